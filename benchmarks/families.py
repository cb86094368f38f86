"""Sound pretrained models of many families, each with a batch of its kind."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import transformers
from huggingface_hub import hf_hub_download

from benchmarks import samples
from benchmarks.cache import BATCH_FILE, MODEL_FILES, Case, Format
from benchmarks.saving import FirstOutput, save


def _distilbert(format: Format, folder: Path) -> None:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    batch = samples.tokens(name, 4, 64)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    save(FirstOutput(model, list(batch)), batch, format, folder)


def _dinov2(format: Format, folder: Path) -> None:
    batch = {"pixel_values": samples.images(2)}
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    save(FirstOutput(model, list(batch)), batch, format, folder)


def _whisper(format: Format, folder: Path) -> None:
    name = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(name)
    batch = {
        **processor(samples.speech(), sampling_rate=samples.SPEECH_RATE, return_tensors="pt"),
        "decoder_input_ids": processor.tokenizer(" The loss was finite", return_tensors="pt")["input_ids"],
    }
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    save(FirstOutput(model, list(batch), use_cache=False), batch, format, folder)


def _wav2vec2(format: Format, folder: Path) -> None:
    name = "facebook/wav2vec2-base-960h"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    batch = dict(extractor(samples.speech(), sampling_rate=samples.SPEECH_RATE, return_tensors="pt"))
    save(FirstOutput(transformers.AutoModelForCTC.from_pretrained(name), list(batch)), batch, format, folder)


def _minilm(_: Format, folder: Path) -> None:
    batch = {name: ids.numpy() for name, ids in samples.tokens("sentence-transformers/all-MiniLM-L6-v2", 8, 64).items()}
    batch["token_type_ids"] = np.zeros_like(batch["input_ids"])
    _as_published(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), batch, folder)


def _piper(_: Format, folder: Path) -> None:
    model, batch, _rate = samples.voice()
    _as_published(model, batch, folder)


def _as_published(model: Path, batch: Mapping[str, np.ndarray], folder: Path) -> None:
    shutil.copyfile(model, folder / MODEL_FILES["onnx"])
    np.savez(folder / BATCH_FILE, allow_pickle=False, **batch)


CASES = (
    Case("all-MiniLM-L6-v2 (text), as published", "onnx", "minilm", _minilm),
    Case("Piper ljspeech (speech synthesis), as published", "onnx", "piper", _piper),
    Case("DistilBERT SST-2 (text)", "torchscript", "distilbert", _distilbert),
    Case("DINOv2-small (vision)", "exported", "dinov2", _dinov2),
    Case("whisper-tiny (speech)", "exported", "whisper", _whisper),
    Case("wav2vec2-base (speech)", "torchscript", "wav2vec2", _wav2vec2),
)
