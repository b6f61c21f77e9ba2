"""A draft vocabulary that needs no data: the source's tokens, and those that the verifier has rated highly."""

import numpy as np

from specdec.decoding.request import Request
from specdec.models.backends.native.linear import Arena, PackedMatrix

_FEWEST_TOKENS, _SHARE = 8192, 16  # it has this many, or one in this many of a larger vocabulary
_FIRST_ROUNDS = 8
_FADING = 0.01  # logits a request, so that tokens of another language or subject give way


class DraftVocabulary:
    """The rows of a drafter's output layer that are worth scoring.

    The native round keeps `closeness` up to date: for each token, how near to the verifier's best logit it has ever
    come. A few positions rank all the tokens of the output's language above the rest, written or not.
    """

    def __init__(self, whole: PackedMatrix, verifier_vocab: int) -> None:
        self.whole, self.closeness = whole, np.full(verifier_vocab, -np.inf, np.float32)
        self._shared = min(whole.outputs, verifier_vocab)
        size = max(_FEWEST_TOKENS, self._shared // _SHARE)
        self.pays = 2 * size <= self._shared
        self._part = PackedMatrix((size, whole.inputs), whole.format, whole.bias is not None, False, Arena())
        self._tokens, self._has = np.empty(0, np.int64), np.zeros(verifier_vocab, bool)
        self._request: Request | None = None
        self._rounds = 0

    def output_for(self, request: Request) -> tuple[PackedMatrix, int | None]:
        """An output layer, and the address of its tokens. It is the whole one until the verifier has said enough."""
        self._rounds += 1
        if not self.pays or self._rounds <= _FIRST_ROUNDS:
            return self.whole, None
        if request is not self._request or not self._has[request.tokens[-1:]].all():
            self._choose(request)
        return self._part, self._tokens.ctypes.data

    def _choose(self, request: Request) -> None:
        self._request = None
        self.closeness -= _FADING
        ranks = self.closeness[: self._shared].copy()
        ranks[[token for token in request.source + request.tokens[-1:] if token < self._shared]] = np.inf
        self._tokens = np.sort(np.argpartition(ranks, -self._part.outputs)[-self._part.outputs :])
        self._part.select(self.whole, self._tokens)
        self._has[:] = False
        self._has[self._tokens], self._request = True, request
