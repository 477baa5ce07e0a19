"""What the capture check prints for a real small model, when it is right and when it is broken on purpose.

python -m benchmarks.wrong_capture [--rows 16] [--long | --hard]

These results for SmolLM2-135M, on 16 of its own greedy conversations, are the evidence for the default
perplexity limit and for the advice to set `capture.min_agreement=0.93`:

                                        Perplexity   Agreement   Caught by default
    right                                     1.63         98%
    right, INT4                               1.78         85%
    swapped nibbles                            3e8          0%   yes
    final norm applied twice                   407         34%   yes
    RoPE base 1,000, with --long             1,089         18%   yes
    RoPE base 1,000                           2.78         74%   no
    RoPE base 10,000, with --long             1.87         86%   no
    RoPE base 10,000                          1.66         89%   no
    RoPE base 50,000, with --long             1.61         94%   no
    RoPE base 50,000                          1.60         94%   no
    RoPE base 1,000,000, with --long          1.97         86%   no
    RoPE base 1,000,000                       1.89         89%   no
    last layer left out                       6.31         65%   no
    final norm's weight doubled               1.28         98%   no

With --hard, the right capture had perplexities of 38 to 415 and passed, because the built-in text had 3.86.
That text had 11.8 and 22.1 under the two faults, so all six wrong captures were caught.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.generated_target import INT4
from eagle3_mla.data.capture.checks import CHECK, CHECK_FOLDER
from eagle3_mla.data.capture.perplexity import Plausibility
from eagle3_mla.data.capture.stage import capture, check_capture
from eagle3_mla.data.prepare.stage import prepare_tokens
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.stores.tokens import Sample, TokenStore, write_tokens
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import load_recipe

Tensors = dict[str, Tensor]
Fault = Callable[[Tensors, dict[str, Any]], None]


def _int4(tensors: Tensors, config: dict[str, Any], order: tuple[int, ...] = tuple(range(8))) -> None:
    """Quantize the feed-forward weights as Kimi has them. `order` is the place of each column in its word."""
    config["quantization_config"] = INT4
    for name in [name for name in tensors if ".mlp." in name]:
        groups = tensors.pop(name).float().unflatten(1, (-1, 32))
        scales = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
        nibbles = (groups / scales).round().clamp(-8, 7).long().flatten(1).unflatten(1, (-1, 8)) + 8
        tensors[f"{name}_packed"] = (nibbles << 4 * torch.tensor(order)).sum(-1).to(torch.int32)
        tensors[f"{name}_scale"] = scales[..., 0]


def _scale_norm(factor: Callable[[Tensor], Tensor | float]) -> Fault:
    return lambda tensors, _: tensors.update(
        {"model.norm.weight": (w := tensors["model.norm.weight"]) * factor(w)}
    )


FAULTS: dict[str, Fault] = {
    "right": lambda tensors, config: None,
    "right, INT4": _int4,
    "swapped nibbles": lambda tensors, config: _int4(tensors, config, (1, 0, 3, 2, 5, 4, 7, 6)),
    "RoPE base 1,000 for 100,000": lambda tensors, config: config.update(rope_theta=1_000),
    "RoPE base 10,000 for 100,000": lambda tensors, config: config.update(rope_theta=10_000),
    "RoPE base 50,000 for 100,000": lambda tensors, config: config.update(rope_theta=50_000),
    "RoPE base 1,000,000 for 100,000": lambda tensors, config: config.update(rope_theta=1_000_000),
    # A second norm multiplies by the weight again and divides by the first one's size.
    "final norm applied twice": _scale_norm(lambda weight: weight / weight.float().square().mean().sqrt()),
    "final norm's weight doubled": _scale_norm(lambda weight: 2),
    "last layer left out": lambda tensors, config: config.update(
        num_hidden_layers=config["num_hidden_layers"] - 1
    ),
}

# Model-written replies that a small English model finds hard, although nothing is wrong with it.
HARD_TEXTS = {
    "German": (
        "Was habt ihr am Wochenende gemacht?",
        "Am Samstag sind wir früh aufgebrochen, weil Oma ihren Schuppen ausräumen wollte. Zwischen rostigen "
        "Gießkannen fanden wir Briefe, die niemand mehr entziffern konnte. Später zog ein Gewitter auf, also "
        "blieben wir zum Abendbrot und stritten darüber, wem der alte Plattenspieler eigentlich gehört.",
    ),
    "Finnish": (
        "Mitä teitte viikonloppuna?",
        "Lauantaina ajoimme mökille, vaikka tie oli vielä jäässä. Naapuri lainasi meille kairan, mutta kalaa "
        "ei tullut koko päivänä. Illalla lämmitimme saunan ja kuuntelimme radiosta vanhoja iskelmiä, kunnes "
        "sähköt katkesivat ja kaikki menivät aikaisin nukkumaan.",
    ),
    "terse notes": (
        "status?",
        "ok so deploy borked again, prob the cert thing. pinged Marta, she's out til thurs. rolled back "
        "eu-west only, apac still flapping. dont touch the cron pls. also who ate my dumplings?? ticket "
        "later, gotta grab kid from judo. oh and finance wants that spreadsheet, no clue which one lol",
    ),
}


def checked(
    folder: Path, names: list[str], rows: int, joined: bool = False, settings: Sequence[str] = ()
) -> Iterator[tuple[str, Plausibility, bool]]:
    """Return each fault's figures, and whether capture warned of it.

    `joined` makes one long sample of all rows.
    """
    given = [f"data.max_rows={rows}", "data.held_out=0", "capture.implausible=warn", *settings]
    recipe = load_recipe("quickstart", [f"output_dir={folder}", *given])
    with redirect_stdout(StringIO()):
        inputs = RunInputs(recipe)
        tokens = prepare_tokens(inputs)
        original = TargetSpec.of_recipe(recipe).open()
    if joined:
        with write_tokens(folder / "joined") as writer:
            writer.add("train", Sample(tokens["train"].tokens, tokens["train"].mask))
        tokens = TokenStore(folder / "joined")
    for name in names:
        tensors = {key: original.tensor(key) for key in original.file_of}
        config = original.files.json("config.json")
        FAULTS[name](tensors, config)
        (target := folder / "target").mkdir()
        save_file(tensors, target / "model.safetensors")
        inputs.tokenizer.save_pretrained(target)
        (target / "config.json").write_text(json.dumps(config))
        broken = load_recipe("quickstart", [f"output_dir={target}", f"target.model={target}", *given])
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as warnings:
            store = capture(broken, tokens, (2, 15, 27), False, check_capture(broken))
        figures = Plausibility(**CHECK.read(store.folder / CHECK_FOLDER)["figures"])
        shutil.rmtree(target)
        yield name, figures, "LOOKS WRONG" in warnings.getvalue()


def hard_data(folder: Path, name: str) -> list[str]:
    """Write one of `HARD_TEXTS` as a data file, and return the setting that names it."""
    question, answer = HARD_TEXTS[name]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    path = folder / "hard.jsonl"
    path.write_text(json.dumps({"messages": messages}) + "\n")
    return [f"data.path={path}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=16, help="conversations to capture")
    parser.add_argument("--long", action="store_true", help="join them into one sample, and vary RoPE only")
    parser.add_argument("--hard", action="store_true", help="capture foreign and hard text instead")
    arguments = parser.parse_args()
    names = [name for name in FAULTS if not arguments.long or name == "right" or "RoPE" in name]
    if arguments.hard:
        names = ["right", "last layer left out", "RoPE base 1,000 for 100,000"]
    for text in HARD_TEXTS if arguments.hard else [""]:
        with tempfile.TemporaryDirectory() as folder:
            data = hard_data(Path(folder), text) if text else []
            for name, figures, warned in checked(Path(folder), names, arguments.rows, arguments.long, data):
                print(f"{text:<12}{name:<34} {'caught' if warned else 'passes'}: {figures}", flush=True)


if __name__ == "__main__":
    main()
