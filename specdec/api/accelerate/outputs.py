"""Decoding a batch, and the tensors and output objects that `transformers` would have made of it."""

from typing import Any

import torch
from torch import Tensor
from transformers import generation

from specdec.api.accelerate.batch import Batch
from specdec.api.accelerate.support import UnsupportedError
from specdec.decoding.engine import Engine
from specdec.decoding.logits_processors import BadWords, History
from specdec.decoding.request import Request
from specdec.decoding.scheduler import Call
from specdec.models.devices import full_precision


def greedy_or_sampling(batch: Batch, streamer: Any) -> Any:
    config = batch.config
    requests = [batch.request(row) for row in range(len(batch.prompts))]
    if streamer is None:
        batch.engine.run(requests)
    else:
        streamer.put(batch.prompts.cpu())
        _stream(batch.engine, requests, batch.pad, streamer)
        streamer.end()
    written = _padded([request.tokens[request.num_forced :] for request in requests], batch.pad, batch.prompts)
    sequences = torch.cat([batch.prompts, written], dim=1)
    if not config.return_dict_in_generate:
        return sequences

    logits = _logits(batch, written) if config.output_scores or config.output_logits else ()
    steps = enumerate(logits, batch.prompts.shape[1]) if config.output_scores else ()
    scores = tuple(batch.their_processors(sequences[:, :length], step.clone()) for length, step in steps)
    prompted = batch.architecture.prompted
    kind = generation.GenerateDecoderOnlyOutput if prompted else generation.GenerateEncoderDecoderOutput
    return kind(sequences=sequences, scores=scores or None, logits=logits if config.output_logits else None)


def _stream(engine: Engine, requests: list[Request], pad: int, streamer: Any) -> None:
    """A streamer takes one token of every row at a time, so it goes at the pace of the slowest."""
    try:
        engine.add(*requests, call=Call(blocking=True))
        place = requests[0].num_forced
        while True:
            engine.run_until(lambda: all(request.done or len(request.tokens) > place for request in requests))  # noqa: B023
            for error in filter(None, (request.error for request in requests)):
                raise error
            column = [request.tokens[place : place + 1] for request in requests]
            if not any(column):
                return
            streamer.put(torch.tensor([token[0] if token else pad for token in column], device="cpu"))
            place += 1
    finally:
        engine.abort(*requests)


def _logits(batch: Batch, written: Tensor) -> tuple[Tensor, ...]:
    """(rows, vocab) for each step, from one more pass. As in `transformers`, a row that has ended reads its padding."""
    steps, rows = written.shape[1], enumerate(written.tolist())
    requests = batch.engine.run([batch.request(row, written=ids, room=0) for row, ids in rows])
    hidden = torch.stack([torch.stack(request.states.target[-steps:]) for request in requests if request.states], dim=1)
    verifier = batch.engine.verifier
    with torch.inference_mode(), full_precision(verifier.device):
        logits = verifier.logits(hidden)
    return logits.to(written.device, copy=True).unbind()


def beam_search(batch: Batch) -> Any:
    config, width, count = batch.config, batch.config.num_beams, batch.config.num_return_sequences
    firsts = range(0, len(batch.prompts), width)
    logs = [_BeamLog(bool(config.output_scores)) for _ in firsts] if config.return_dict_in_generate else []
    requests = batch.engine.run([batch.request(row, *logs[n : n + 1]) for n, row in enumerate(firsts)])
    best = [hypothesis for request in requests if request.beams for hypothesis in request.beams.finished[:count]]
    if len(best) < count * len(requests):
        raise UnsupportedError("num_return_sequences above the number of outputs that the bans allow")
    fill = batch.pad or next(iter(batch.eos), 0)  # `transformers` takes a padding id of 0 for none
    prompts = batch.prompts[::width].repeat_interleave(count, dim=0)
    sequences = torch.cat([prompts, _padded([hypothesis.tokens for hypothesis in best], fill, prompts)], dim=1)
    if not config.return_dict_in_generate:
        return sequences

    paths = [logs[n // count].path(hypothesis.tokens, firsts[n // count]) for n, hypothesis in enumerate(best)]
    fields: dict[str, Any] = {"sequences": sequences, "beam_indices": _padded(paths, -1, prompts).int()}
    if config.output_scores:
        # There, every search goes on until the last has ended. Its beams are those of a search that bans EOS.
        steps, ban = max(len(log.scores) for log in logs), BadWords(tuple((token,) for token in batch.eos))
        early = [(row, log) for row, log in zip(firsts, logs, strict=True) if len(log.scores) < steps]
        batch.engine.run([batch.request(row, log, ban, ends=False, room=steps) for row, log in early])
        fields["scores"] = tuple(torch.cat([log.scores[n] for log in logs]).to(prompts.device) for n in range(steps))
        fields["sequences_scores"] = torch.tensor([hypothesis.score for hypothesis in best], device=prompts.device)
    prompted = batch.architecture.prompted
    return (generation.GenerateBeamDecoderOnlyOutput if prompted else generation.GenerateBeamEncoderDecoderOutput)(
        **fields
    )


class _BeamLog:
    """The last logits processor of one search. It changes nothing, and notes each step's beams."""

    def __init__(self, keeps_scores: bool) -> None:
        self.keeps_scores = keeps_scores
        self.beams: dict[int, list[list[int]]] = {}  # by step: the tokens that each has written
        self.scores: dict[int, Tensor] = {}  # by step: (beams, vocab)

    def __call__(self, logits: Tensor, history: History) -> Tensor:
        step = int(history.written[0] - history.forced[0])
        self.beams.setdefault(step, history.tokens[:, history.tokens.shape[1] - step :].tolist())
        if self.keeps_scores:
            self.scores.setdefault(step, logits.clone())
        return logits

    def path(self, tokens: list[int], first: int) -> list[int]:
        """The row of the batch that each token was chosen in, if this search's rows begin at `first`."""
        return [first + self.beams[step].index(tokens[:step]) for step in range(len(tokens))]


def _padded(rows: list[list[int]], fill: int, like: Tensor) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [fill] * (width - len(row)) for row in rows], device=like.device)
