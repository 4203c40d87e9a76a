"""Streams a chat with SmolLM2, whose key-value cache stays on the server.

optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct smollm2
python examples/chat.py smollm2 ["a message of your own" ...]
"""

from pathlib import Path

import torch
from common import check, command_line, connect
from transformers import AutoModelForCausalLM, AutoTokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the tokenizer, and the model to check with
MOST_TOKENS = 64  # for one answer
MESSAGES = ["What is the capital of France?", "Name one thing to see there."]
UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # ends the text while a character lacks some of its bytes


def answer_with_transformers(prompt: list[int]) -> list[int]:
    network = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    ids = torch.tensor([prompt])
    (tokens,) = network.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=MOST_TOKENS, do_sample=False
    )
    return [each for each in tokens[len(prompt) :].tolist() if each != network.config.eos_token_id]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("model", type=Path, help="the export's folder. With --url, its name there.")
    parser.add_argument("messages", nargs="*", default=MESSAGES, help="your side of the chat")
    arguments = parser.parse_args()
    tokenizer, chat = AutoTokenizer.from_pretrained(REPOSITORY), []

    with connect(arguments.url, "--models", str(arguments.model)) as ks:
        for message in arguments.messages:
            print(f"> {message}")
            chat.append({"role": "user", "content": message})
            # Each turn sends the whole chat. The server computes only what it has not seen.
            prompt = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=False
            )
            inputs, tokens, shown = {"input_ids": prompt}, [], ""
            for token in ks.stream(arguments.model.name, inputs, max_new_tokens=MOST_TOKENS):
                tokens.append(token)
                text = tokenizer.decode(tokens).rstrip(UNFINISHED)
                print(text[len(shown) :], end="", flush=True)
                shown = text
            print("\n")
            chat.append({"role": "assistant", "content": shown})
        again = ks.generate(arguments.model.name, inputs, max_new_tokens=1)

    check("the last answer is that of transformers", tokens == answer_with_transformers(prompt))
    found = f"{again.cached_tokens} of {len(prompt)} tokens"
    check(f"a prompt that is sent again reuses its cache ({found})", again.cached_tokens > 0)


if __name__ == "__main__":
    main()
