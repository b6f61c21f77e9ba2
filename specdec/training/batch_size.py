"""`data.batch_tokens=auto`: the largest batch that a GPU has room for, from the sizes of the network."""

from specdec.models.architecture import Architecture
from specdec.models.io.checkpoint import Network

USUAL_TOKENS = 4096  # where there is no GPU, or the module or the data are a user's own
MOST_TOKENS = 32_768  # a larger batch takes more memory for little more speed
_USABLE = 0.8  # of the memory. The rest is for the allocator's gaps, the libraries and validation
_WEIGHT_BYTES = 24  # the weight, its gradient, two moments, a 16-bit copy, and room for DDP's bucket
_LOGIT_BYTES = 20  # logits and log-probabilities, and the gradients of both
_SHORTEST = 4  # tokens a sentence in the batch with the most rows. A drafter adds its blocks to each row


def batch_tokens_that_fit(network: Network, max_length: int, prefixes: int, memory: float) -> int:
    """For a device with `memory` bytes. Never less than one pair of `max_length`."""
    room = _USABLE * memory - _WEIGHT_BYTES * sum(weight.numel() for weight in network.parameters())
    return max(max_length, min(MOST_TOKENS, int(room / token_bytes(network.architecture, max_length, prefixes))))


def token_bytes(architecture: Architecture, max_length: int, prefixes: int) -> float:
    """What each token of a batch takes until the backward pass is over. An estimate for float32, on the high side.

    prefixes: those that a drafter draws from each sentence.
    """
    decoded, scored = 1.0, 1  # for each token of the batch
    if architecture.block_size is not None:
        decoded, scored = (prefixes + 1) / 2 + prefixes * architecture.block_size / _SHORTEST, prefixes
    # Fused attention keeps no scores. It does keep a bias for each head if that is learned, and its gradient.
    keys = 3 * architecture.heads * max_length if architecture.positions == "relative" else max_length
    encoder = architecture.encoder_layers * _layer_values(architecture, 1, keys)
    decoder = architecture.decoder_layers * _layer_values(architecture.for_decoder(), 2, keys)
    embedded = 6 * architecture.width  # embeddings, positions, and their sums
    return 4 * (embedded + encoder + decoded * (embedded + decoder)) + _LOGIT_BYTES * scored * architecture.vocab_size


def _layer_values(architecture: Architecture, attentions: int, keys: int) -> int:
    inner, hidden = architecture.heads * architecture.head_size, architecture.feed_forward
    around = 4 * architecture.width  # each sublayer's input and output, its dropout and its norm
    return attentions * (around + 5 * inner) + keys + around + (4 if architecture.gated else 2) * hidden
