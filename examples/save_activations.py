"""Saves what each module of a model puts out in transformers, to compare a Portfire model with.

    pip install torch transformers
    python save_activations.py openai-community/gpt2 --prompt "Hello, world" gpt2.safetensors

The file holds `input_ids`, and each module's output as f32 [tokens, width] under the module's name.
`order` in its metadata lists the names as the modules finished, so a part comes before its whole.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file


def load(name: str) -> torch.nn.Module:
    architectures = transformers.AutoConfig.from_pretrained(name).architectures or []
    endings = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
    generates = any(architecture.endswith(endings) for architecture in architectures)
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def record(model: torch.nn.Module, input_ids: list[int]) -> dict[str, torch.Tensor]:
    """The modules that hold weights and give a row for each token."""
    outputs: dict[str, torch.Tensor] = {}

    def keep(name: str, _module: object, _inputs: object, output: object) -> None:
        rows = output[0] if isinstance(output, tuple) else output
        if isinstance(rows, torch.Tensor) and rows.shape[:-1] == (1, len(input_ids)):
            outputs[name] = rows[0].float().contiguous().clone()

    for name, module in model.named_modules():
        if name and any(True for _ in module.parameters()):
            # Portfire names tensors without these wrappers.
            name = name.replace("model.language_model.", "model.").removeprefix("transformer.")
            module.register_forward_hook(partial(keep, name))
    with torch.no_grad():
        model(torch.tensor([input_ids]))
    return outputs


def token_ids(text: str) -> list[int]:
    return [int(token) for token in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a hub name or a folder")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="raw text")
    source.add_argument("--token-ids", type=token_ids, metavar="1,2,3")
    parser.add_argument("output", type=Path, help="the .safetensors file to write")
    arguments = parser.parse_args()

    input_ids = arguments.token_ids
    if input_ids is None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        input_ids = tokenizer(arguments.prompt)["input_ids"]
    if not input_ids:
        parser.error("the prompt has no tokens")

    outputs = record(load(arguments.model), input_ids)
    draft = arguments.output.with_name(f"{arguments.output.name}.partial")
    tensors = outputs | {"input_ids": torch.tensor(input_ids)}
    save_file(tensors, draft, {"order": json.dumps(list(outputs))})
    draft.replace(arguments.output)
    print(f"{arguments.output}: {len(outputs)} modules, {len(input_ids)} tokens")


if __name__ == "__main__":
    main()
