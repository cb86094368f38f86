"""Inputs that look like real ones, made without a data set."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

SPEECH_RATE = 16_000
_VOICES, _VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PHONEMES = "ðə lˈɔs wʌz fˈaɪnaɪt ʌntˈɪl ðə lˈæst stˈɛp, ænd ðˈɛn ɪt wʌz nˌɑːt ɐ nˈʌmbɚ."


def tokens(repository: str, samples: int, length: int, first_topic: int = 0) -> dict[str, torch.Tensor]:
    """Prose from Python's own manual. Every second sample is shorter, and padded."""
    prose = [topics[name].split() for name in sorted(topics) if len(topics[name]) > 2000][first_topic:][:samples]
    texts = [" ".join(words[: length // 3 if index % 2 else length]) for index, words in enumerate(prose)]
    tokenizer: Any = AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    return {name: encoded[name] for name in ("input_ids", "attention_mask")}


def images(samples: int, side: int = 224) -> torch.Tensor:
    """Normalised pixels with a photograph's 1/f spectrum, and its flat patches of clipped light and shadow."""
    noise = torch.randn(samples, 3, side, side, generator=torch.Generator().manual_seed(0))
    frequency = torch.hypot(torch.fft.fftfreq(side)[:, None], torch.fft.rfftfreq(side)).clamp(min=1 / side)
    field = torch.fft.irfft2(torch.fft.rfft2(noise + 2 * noise[:, :1]) / frequency)
    pixels = (0.5 + 0.3 * field / field.std()).clamp(0, 1).mul(255).round().div(255)
    return (pixels - 0.45) / 0.225


def voice() -> tuple[Path, dict[str, np.ndarray], int]:
    """A Piper voice, the inputs that make it say a sentence, and its sample rate."""
    config = json.loads(Path(hf_hub_download(_VOICES, f"{_VOICE}.json")).read_text())
    ids = [config["phoneme_id_map"][symbol][0] for symbol in f"^_{'_'.join(_PHONEMES)}_$"]
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array(scales, np.float32)}
    return Path(hf_hub_download(_VOICES, _VOICE)), inputs, config["audio"]["sample_rate"]


def speech() -> np.ndarray:
    """That sentence, spoken."""
    model, inputs, rate = voice()
    sound = torch.from_numpy(ort.InferenceSession(model).run(None, inputs)[0]).view(1, 1, -1)
    return F.interpolate(sound, scale_factor=SPEECH_RATE / rate, mode="linear").flatten().numpy()
