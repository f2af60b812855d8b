"""Writes down the speech in a WAV file, with Whisper."""

import argparse
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import AutoProcessor, WhisperForConditionalGeneration


def pieces(path: Path, seconds: int, rate: int) -> Iterator[np.ndarray]:
    """The sound in one channel, at `rate` samples a second."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} must have 16-bit samples, got {8 * file.getsampwidth()}")
        while frames := file.readframes(seconds * file.getframerate()):
            sound = np.frombuffer(frames, "<i2").reshape(-1, file.getnchannels()).mean(1) / 2**15
            count = max(len(sound) * rate // file.getframerate(), 1)
            yield np.fft.irfft(np.fft.rfft(sound, norm="forward"), count, norm="forward")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", type=Path, help="a WAV file of 16-bit samples")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name or a folder")
    parser.add_argument("--device", default="tpu")
    parser.add_argument("--tokens", type=int, default=200, help="the most for each 30 seconds")
    options = parser.parse_args()

    processor = AutoProcessor.from_pretrained(options.model)
    model = WhisperForConditionalGeneration.from_pretrained(options.model).to(options.device)
    seconds, rate = (
        processor.feature_extractor.chunk_length,
        processor.feature_extractor.sampling_rate,
    )
    for piece in pieces(options.sound, seconds, rate):
        features = processor(piece, sampling_rate=rate, return_tensors="pt").to(options.device)
        tokens = model.generate(**features, max_new_tokens=options.tokens)
        print(processor.decode(tokens[0], skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
