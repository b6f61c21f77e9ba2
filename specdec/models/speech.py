"""The Transformer whose source is audio: Whisper."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.nn import functional

from specdec.checks import Count
from specdec.errors import SpecDecError
from specdec.models.architecture import Architecture
from specdec.models.kv_cache import KVCache
from specdec.models.spectrogram import HOP, log_mel
from specdec.models.transformer import Input, Transformer

STRIDE = 2 * HOP  # samples from one of the encoder's positions to the next, and from one timestamp to the next
NOT_TEXT = "Whisper reads audio, not text, and specdec does not train it. Use decoder.transcribe, or task=transcribe."


@dataclass(frozen=True)
class SpeechArchitecture(Architecture):
    mel_bands: Count = 80
    audio_positions: Count = 1500  # the encoder's; `max_positions` are the decoder's


@dataclass(eq=False)
class Window:
    """The stretch of a recording that the encoder hears at once: its samples, or else its ready `frames`."""

    samples: Tensor | None  # mono, at 16 kHz
    positions: int  # what the verifier's encoder makes of them, however few they are
    frames: Tensor | None = None  # (2 × positions, bands): the verifier's spectrogram
    encoded: Tensor | None = None  # (positions, width): its encoder's output, for another attempt or a drafter

    def spectrogram(self, bands: int) -> Tensor:
        """The verifier is the first to ask. A drafter may have other bands."""
        if self.frames is not None and self.frames.shape[1] == bands:
            return self.frames
        if self.samples is None:
            assert self.frames is not None
            return functional.interpolate(self.frames[None], bands, mode="linear")[0]
        frames = log_mel(self.samples, 2 * self.positions, bands)
        self.frames = frames if self.frames is None else self.frames
        return frames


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
        raise SpecDecError(NOT_TEXT)

    def listen(self, windows: Sequence[Window]) -> KVCache:
        """The keys and values that the decoder's layers attend to. Each window is encoded only once."""
        encoded = []
        for window in windows:
            if window.encoded is None:
                window.encoded = self.encode_frames(window.spectrogram(self.architecture.mel_bands))
            encoded.append(window.encoded)
        return self.remember_each(encoded)

    def encode_frames(self, frames: Tensor) -> Tensor:
        """(frames, bands) -> (frames / 2, width)."""
        assert self.encoder is not None
        embedded = self.encoder_input.convolve(frames.to(self.device, self.dtype))[None]
        return self.encoder(self.encoder_input(embedded, self.encoder_input.locate(embedded)), [embedded.shape[1]])[0]
