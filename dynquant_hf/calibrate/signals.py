"""Random text, images and sound that have the coarse statistics of real ones. All are made on the CPU."""

import math

import torch
from torch import Generator, Tensor
from torch.nn.functional import avg_pool1d, interpolate
from transformers.audio_utils import mel_filter_bank

_SHAPES = 160
#: Samples in a second, in a frame's window and between frames, as most speech models have them.
RATE, _WINDOW, HOP = 16_000, 400, 160
# A phone: its frames, the loudness of voice and of hiss, three formants and the hiss's centre in Hz. The formants are
# the usual figures for an American man's vowels and consonants.
_VOWELS = [
    (frames, 1, 0, first, second, third, 3000)
    for frames, first, second, third in (
        *((12, 270, 2290, 3010), (8, 390, 1990, 2550), (10, 530, 1840, 2480), (14, 660, 1720, 2410)),
        *((14, 730, 1090, 2440), (13, 570, 840, 2410), (11, 300, 870, 2240), (6, 500, 1400, 2500)),
    )
]
_HUMS = [(7, 0.5, 0, *formants, 3000) for formants in ((250, 1100, 2200), (250, 1600, 2600), (330, 1050, 2850))]
_GLIDES = [(7, 0.7, 0, *formants, 3000) for formants in ((310, 1060, 1380), (290, 610, 2150))]
_HISSES = [(11, 0, 1, 320, 1400, 2550, 6000), (11, 0, 1, 300, 1850, 2750, 3200), (9, 0, 0.2, 340, 1100, 2100, 5000)]
_STOPS = [
    [(frames, voice, 0, 200, second, 2500, burst), (frames // 2, voice, 0.6, 300, second, 2500, burst)]
    for second, burst in ((900, 1000), (1700, 4200), (2000, 2200))
    for frames, voice in ((6, 0), (4, 0.15))
]
_CONSONANTS = [*([phone] for phone in (*_HUMS, *_GLIDES, *_HISSES)), *_STOPS]
_PAUSE = (24, 0, 0, 500, 1500, 2500, 3000)


def _uniform(generator: Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def _normal(generator: Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _steps(count: int) -> Tensor:
    return torch.linspace(0, 1, count, dtype=torch.float32, device="cpu")


def tokens(generator: Generator, length: int, vocabulary: int) -> Tensor:
    """Ids `[length]`. Low ones are drawn more often, because vocabularies tend to list common tokens first."""
    return (_uniform(generator, length) ** 3 * vocabulary).long().clamp(max=vocabulary - 1)


def image(generator: Generator, channels: int, height: int, width: int) -> Tensor:
    """Overlapping shapes of all sizes under 1/f noise (a "dead leaves" image), in the range of normalised pixels."""
    y, x = _steps(height)[:, None], _steps(width)
    colours = 0.55 * _normal(generator, _SHAPES, 1) + 0.25 * _normal(generator, _SHAPES, channels)
    top = torch.zeros(height, width, dtype=torch.int64, device="cpu")
    for index, (row, column, angle, aspect) in enumerate(_uniform(generator, _SHAPES, 4).tolist()):
        cos, sin = math.cos(math.pi * angle), math.sin(math.pi * angle)
        along, across = cos * (y - row) + sin * (x - column), (cos * (x - column) - sin * (y - row)) * (1 + 3 * aspect)
        distance = torch.hypot(along, across) if index % 2 else torch.maximum(along.abs(), across.abs())
        top.masked_fill_(distance < 0.8 / (1 + index) ** 0.7, index)
    frequency = torch.hypot(torch.minimum(y, 1 - y), torch.minimum(x, 1 - x)) + 0.01
    noise = _normal(generator, height, width) + 0.3 * _normal(generator, channels, height, width)
    texture = torch.fft.ifft2(torch.fft.fft2(noise) / frequency**1.3).real
    roughness = 0.4 * _uniform(generator, _SHAPES) ** 2 + 0.03
    return (colours[top].permute(2, 0, 1) + roughness[top] * texture / texture.std()).clamp(-2, 2)


def _spectrum(sound: Tensor) -> Tensor:
    window = torch.hann_window(_WINDOW, dtype=torch.float32, device="cpu")
    return torch.stft(sound, _WINDOW, HOP, window=window, pad_mode="constant", return_complex=True)


def _syllables(generator: Generator, frames: int) -> Tensor:
    """`[6, frames]`: the course of a phone's last six values through random syllables."""
    phones: list[tuple[float, ...]] = [_PAUSE]
    while sum(phone[0] for phone in phones) < frames + 4:
        onset, vowel, coda, closes, pauses = _uniform(generator, 5).tolist()
        phones += [*_CONSONANTS[int(onset * len(_CONSONANTS))], _VOWELS[int(vowel * len(_VOWELS))]]
        phones += _CONSONANTS[int(coda * len(_CONSONANTS))] * (closes < 0.4) + [_PAUSE] * (pauses < 0.08)
    table = torch.tensor(phones, dtype=torch.float32, device="cpu")
    steps = table[:, 1:].repeat_interleave(table[:, 0].long(), 0).T
    return torch.cat([avg_pool1d(steps[:2, 1:], 3, 1)[:, :frames], avg_pool1d(steps[2:], 5, 1)[:, :frames]])


def speech(generator: Generator, frames: int) -> Tensor:
    """Babble from a formant synthesizer, `[frames * HOP]` with a variance of 1."""
    samples, height = frames * HOP, float(_uniform(generator, 1))
    melody = interpolate(_uniform(generator, 1, 1, frames // 25 + 2), samples, mode="linear").flatten()
    cycles = ((85 + 100 * height) * (1 + 0.3 * melody.double()) / RATE).cumsum(0)
    buzz, hiss = _spectrum((cycles % 1 - 0.5).float()), _spectrum(_normal(generator, samples))
    voiced, hissed, *formants, centre = _syllables(generator, buzz.shape[1])
    hertz = _steps(len(buzz))[:, None] * RATE / 2 / (1 + 0.15 * height)
    voice = buzz * voiced
    for formant, bandwidth in zip((*formants, 3400, 4400, 5500, 6500), (90, 110, 160, 250, 350, 500, 700), strict=True):
        voice = voice * formant**2 / (formant**2 - hertz**2 + 1j * bandwidth * hertz)
    voice = voice * (1 + (hertz / 3300) ** 4)  # stands for the formants above these
    noise = hiss * (0.25 * hissed / (1 + (3 * (hertz - centre) / centre) ** 2) + 2e-3)
    window = torch.hann_window(_WINDOW, dtype=torch.float32, device="cpu")
    sound = torch.istft(voice + noise, _WINDOW, HOP, window=window, length=samples)
    return (sound - sound.mean()) / sound.std()


def log_mel(generator: Generator, bins: int, frames: int, spoken: float = 1.0) -> Tensor:
    """`[bins, frames]` on Whisper's scale, of speech that fills the share `spoken` and then of silence."""
    sound = 0.08 * speech(generator, frames)
    sound[int(spoken * len(sound)) :] = 0
    bank = mel_filter_bank(1 + _WINDOW // 2, 80, 0, RATE / 2, RATE, "slaney", "slaney")
    level = (torch.from_numpy(bank).float().T @ _spectrum(sound)[:, :frames].abs().square()).clamp(min=1e-10).log10()
    return (level.clamp(min=float(level.max()) - 8)[(_steps(bins) * 79).round().long()] + 4) / 4
