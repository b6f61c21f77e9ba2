"""The Transformer whose source is audio: Whisper."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from specdec.checks import Count
from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.kv_cache import KVCache
from specdec.models.spectrogram import HOP, log_mel
from specdec.models.transformer import Input, Transformer

STRIDE = 2 * HOP  # samples from one of the encoder's positions to the next, and from one timestamp to the next


@dataclass(frozen=True)
class SpeechArchitecture(Architecture):
    mel_bands: Count = 80
    audio_positions: Count = 1500  # the encoder's; `max_positions` are the decoder's


@dataclass(eq=False)
class Window:
    """The stretch of a recording that the encoder hears at once."""

    samples: Tensor  # mono, at 16 kHz
    positions: int  # what the verifier's encoder makes of them, however few they are
    encoded: Tensor | None = None  # (positions, width): its output, for further attempts and a drafter that shares it


class AudioInput(Input):
    """Two convolutions of width 3, of which the second halves the frames. They run as linear layers."""

    def __init__(self, architecture: SpeechArchitecture) -> None:
        super().__init__(replace(architecture, max_positions=architecture.audio_positions))
        self.first = nn.Linear(3 * architecture.mel_bands, architecture.width)
        self.second = nn.Linear(3 * architecture.width, architecture.width)

    def convolve(self, frames: Tensor) -> Tensor:
        """(frames, bands) -> (frames / 2, width)."""
        for layer, stride in ((self.first, 1), (self.second, 2)):
            neighbours = functional.pad(frames, (0, 0, 1, 1)).unfold(0, 3, stride).mT.flatten(1)
            frames = functional.gelu(layer(neighbours))
        return frames


class SpeechTransformer(Transformer):
    architecture: SpeechArchitecture
    encoder_input: AudioInput

    def __init__(self, architecture: SpeechArchitecture) -> None:
        super().__init__(architecture)
        self.encoder_input = AudioInput(architecture)

    def encode(self, source: Tensor, lengths: list[int]) -> KVCache:
        raise SpecDecError("Whisper reads audio, not text. Use decoder.transcribe, or task=transcribe.")

    def listen(self, windows: Sequence[Window]) -> KVCache:
        """The keys and values that the decoder's layers attend to."""
        for window in windows:
            if window.encoded is None:
                window.encoded = self._encode(window.samples, window.positions)
        encoded = torch.stack([window.encoded for window in windows if window.encoded is not None])
        return self.decoder.remember(self.memory(encoded), [encoded.shape[1]] * len(windows), encoded)

    def _encode(self, samples: Tensor, positions: int) -> Tensor:
        assert self.encoder is not None
        frames = log_mel(samples, 2 * positions, self.architecture.mel_bands).to(self.device, self.dtype)
        embedded = self.encoder_input.convolve(frames)[None]
        return self.encoder(self.encoder_input(embedded, self.encoder_input.locate(embedded)), [positions])[0]
