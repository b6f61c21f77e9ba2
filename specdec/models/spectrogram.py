"""Whisper's log-mel spectrogram."""

import math
from functools import cache

import torch
from torch import Tensor

SAMPLE_RATE = 16_000
HOP = 160  # samples from one frame to the next
_FFT = 400


def log_mel(samples: Tensor, frames: int, bands: int) -> Tensor:
    """(frames, bands) for mono `samples`, which silence fills up to that many frames."""
    padded = torch.nn.functional.pad(samples, (0, frames * HOP - len(samples)))
    spectrum = torch.stft(padded, _FFT, HOP, window=torch.hann_window(_FFT, device="cpu"), return_complex=True)
    power = spectrum.real.square() + spectrum.imag.square()
    logs = (power.T[:frames] @ _filters(bands)).clamp_(min=1e-10).log10_()
    return logs.clamp_(min=logs.max() - 8).add_(4).div_(4)  # 80 dB of range, scaled to about -1 to 1


@cache
def _filters(bands: int) -> Tensor:
    """(frequencies, bands): triangles of equal area on Slaney's mel scale, which is linear up to 15 mels, or 1 kHz."""
    step, highest = math.log(6.4) / 27, SAMPLE_RATE / 2
    mels = torch.linspace(0, 15 + math.log(highest / 1000) / step, bands + 2, dtype=torch.float64, device="cpu")
    corners = torch.where(mels < 15, mels * 1000 / 15, 1000 * torch.exp(step * (mels - 15)))
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    hertz = torch.linspace(0, highest, _FFT // 2 + 1, dtype=torch.float64, device="cpu")[:, None]
    triangles = torch.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak)).clamp_(min=0)
    return (triangles * 2 / (right - left)).float()
