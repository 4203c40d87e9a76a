"""Transcribes a sound file with Whisper, whose encoder and decoding loop both run on the server.

optimum-cli export onnx --model openai/whisper-tiny whisper-tiny
python examples/transcribe.py whisper-tiny [a WAV file of your own]
"""

import shutil
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
from common import check, command_line, connect
from transformers import WhisperForConditionalGeneration, WhisperProcessor

REPOSITORY = "openai/whisper-tiny"  # the tokenizer, and the model to check with
RATE = 16_000
WINDOW = 30 * RATE  # what Whisper hears at a time
MOST_TOKENS = 224  # for one window
SAMPLE = "The weather today is cold and clear, with a light wind from the north."


def read_sound(path: Path) -> np.ndarray:
    """As one channel at Whisper's rate."""
    try:
        with wave.open(str(path)) as file:
            if file.getsampwidth() != 2 or not file.getnframes():
                sys.exit(f"{path} must have 16-bit samples, and at least one")
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
            mono, rate = samples.reshape(-1, file.getnchannels()).mean(1), file.getframerate()
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"{path} cannot be read as a WAV file: {error}")
    # Cutting the spectrum short drops what the new rate cannot hold, which would otherwise alias.
    length = max(len(mono) * RATE // rate, 2)
    return np.fft.irfft(np.fft.rfft(mono), length) * length / len(mono)


def speak(text: str) -> np.ndarray:
    if not shutil.which("espeak-ng"):
        sys.exit("Name a WAV file, or install espeak-ng to have a sample spoken.")
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-s", "150", "-w", file.name, text], check=True)
        return read_sound(Path(file.name))


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("model", type=Path, help="the export's folder. With --url, its name there.")
    parser.add_argument("sound", type=Path, nargs="?", help="a 16-bit WAV file")
    arguments = parser.parse_args()
    sound = read_sound(arguments.sound) if arguments.sound else speak(SAMPLE)

    processor = WhisperProcessor.from_pretrained(REPOSITORY)
    windows = np.split(sound, range(WINDOW, len(sound), WINDOW))
    features = processor(windows, sampling_rate=RATE, return_tensors="np").input_features

    with connect(arguments.url, "--models", str(arguments.model)) as ks:

        def transcribe(window: np.ndarray) -> np.ndarray:
            inputs = {"input_features": window}
            return ks.generate(arguments.model.name, inputs, max_new_tokens=MOST_TOKENS).tokens

        # Windows that are sent together share each of the decoder's steps.
        tokens = list(ks.map(transcribe, features, concurrency=4))
    text = processor.decode(np.concatenate(tokens), skip_special_tokens=True).strip()
    print(f"{text}\n")

    network = WhisperForConditionalGeneration.from_pretrained(REPOSITORY)
    (wanted,) = network.generate(torch.from_numpy(features[:1]), max_new_tokens=MOST_TOKENS)
    check("the first window's tokens are those of transformers", np.array_equal(tokens[0], wanted))
    if not arguments.sound:
        said = SAMPLE.lower().split()
        heard = sum(word in text.lower().split() for word in said)
        check(f"most of the sample is heard ({heard} of {len(said)} words)", heard > len(said) / 2)


if __name__ == "__main__":
    main()
