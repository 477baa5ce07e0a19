"""Draw the pictures of `quickstart-images`: charts, text and shapes, each with a question about it.

    python -m benchmarks.drawn_pictures recipes/samples/pictures.parquet

The file has the layout of a `datasets` vision set, and no answers: the target writes those.
"""

import argparse
import io
import itertools
import random
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw, ImageFont

from eagle3_mla.console import say

SIDE = 384
COLOURS = ("red", "green", "blue", "orange", "purple", "brown", "teal", "gray", "gold", "navy")
BACKGROUNDS = ("white", "ivory", "lightcyan", "lavender", "mistyrose")
MEASURES = "Sales|Visitors|Rainfall|Errors|Profit|Downloads|Tickets|Speed|Votes|Orders|Costs|Scores"
AXES = {
    "month": "Jan Feb Mar Apr May Jun",
    "day": "Mon Tue Wed Thu Fri Sat",
    "year": "2019 2020 2021 2022 2023 2024",
    "city": "Oslo Lima Rome Cairo Paris Delhi",
    "fruit": "Apple Pear Plum Lime Fig Kiwi",
    "region": "North South East West Coast Hills",
}
GOODS = "Bread Milk Coffee Rice Soap Pens Tea Eggs Cheese Paper Lamp Socks Honey Salt Cable Juice"
HEADINGS = "Notice|Warning|Reminder|Error|Update|Welcome|Agenda|Important"
SUBJECTS = (
    "The library|The server|Your order|The main road|Our office|The swimming pool|The night train|The printer"
    "|This account|The museum|The next lesson|The car park"
)
STATES = (
    "will be closed|is not available|has been delayed|opens again|needs a check|will be moved|is ready"
    "|was cancelled|will be cleaned|is fully booked"
)
TIMES = "on Monday|until noon|next week|this evening|in March|after the holiday|for two days|at 9:30"
ADVICE = (
    "Please try again later.|Ask at the front desk.|Thank you for your patience.|Call us for details."
    "|Save your work now.|Bring your ticket with you.|Use the side door."
)
ANY_PICTURE = (
    "Describe this image in detail.",
    "What does this picture show? Give a full description.",
    "Explain this image to someone who cannot see it.",
    "Write a paragraph about this image.",
)

Canvas = ImageDraw.ImageDraw


def write(canvas: Canvas, place: tuple[float, float], text: str, size: int, anchor: str = "mm") -> None:
    canvas.text(place, text, "black", ImageFont.load_default(size), anchor)


def series(canvas: Canvas, rng: random.Random) -> dict[str, int]:
    """Write a chart's title, and return its values by name."""
    axis = rng.choice(list(AXES))
    write(canvas, (SIDE / 2, 26), f"{rng.choice(MEASURES.split('|'))} by {axis}", 26)
    return {name: rng.randint(10, 99) for name in AXES[axis].split()[: rng.randint(3, 6)]}


def points(canvas: Canvas, values: dict[str, int]) -> list[tuple[float, float]]:
    """Draw the axes and the labels, and return each value's place."""
    canvas.line([(20, 60), (20, 340), (SIDE - 10, 340)], "black", 2)
    step = (SIDE - 40) / len(values)
    places = [(25 + step * (index + 0.5), 340 - 2.5 * value) for index, value in enumerate(values.values())]
    for (name, value), (x, y) in zip(values.items(), places, strict=True):
        write(canvas, (x, 358), name, 18)
        write(canvas, (x, y - 16), str(value), 18)
    return places


def bar_chart(canvas: Canvas, rng: random.Random) -> tuple[str, ...]:
    colour = rng.choice(COLOURS)
    for x, y in points(canvas, series(canvas, rng)):
        canvas.rectangle((x - 20, y, x + 20, 339), colour)
    return "Summarize this chart.", "List each bar with its value, and say which is highest."


def line_chart(canvas: Canvas, rng: random.Random) -> tuple[str, ...]:
    canvas.line(points(canvas, series(canvas, rng)), rng.choice(COLOURS), 4)
    return "Describe the trend in this chart.", "Turn this chart into a table."


def pie_chart(canvas: Canvas, rng: random.Random) -> tuple[str, ...]:
    values = series(canvas, rng)
    total = sum(values.values())
    bounds = itertools.pairwise(itertools.accumulate(values.values(), initial=0))
    slices = zip(values, bounds, rng.sample(COLOURS, len(values)), strict=True)
    for index, (name, (low, high), colour) in enumerate(slices):
        y = 110 + 34 * index
        canvas.pieslice((10, 90, 230, 310), 360 * low / total, 360 * high / total, colour)
        canvas.rectangle((244, y - 8, 260, y + 8), colour)
        write(canvas, (268, y), f"{name} {(high - low) / total:.0%}", 20, "lm")
    return "Summarize this chart.", "Describe each slice of this chart."


def notice(canvas: Canvas, rng: random.Random) -> tuple[str, ...]:
    canvas.rectangle((10, 10, SIDE - 10, SIDE - 10), outline=rng.choice(COLOURS), width=5)
    write(canvas, (SIDE / 2, 48), rng.choice(HEADINGS.split("|")), 34)
    sentences = [
        " ".join(rng.choice(words.split("|")) for words in (SUBJECTS, STATES, TIMES)) + "."
        for _ in range(rng.randint(1, 3))
    ]
    text = " ".join([*sentences, rng.choice(ADVICE.split("|"))])
    for index, line in enumerate(textwrap.wrap(text, 27)):
        write(canvas, (30, 105 + 32 * index), line, 24, "lm")
    return "Transcribe the text in this image.", "What does this notice say, and what should I do?"


def receipt(canvas: Canvas, rng: random.Random) -> tuple[str, ...]:
    write(canvas, (SIDE / 2, 34), f"Receipt {rng.randint(100, 999)}", 30)
    prices = {name: rng.randint(50, 2000) / 100 for name in rng.sample(GOODS.split(), rng.randint(3, 7))}
    for index, (name, price) in enumerate([*prices.items(), ("Total", sum(prices.values()))]):
        write(canvas, (50, 90 + 36 * index), name, 26, "lm")
        write(canvas, (SIDE - 50, 90 + 36 * index), f"${price:.2f}", 26, "rm")
    return "Transcribe the text in this image.", "List everything that was bought, with its price."


def shapes(canvas: Canvas, rng: random.Random) -> tuple[str, ...]:
    cells = list(itertools.product((64, 192, 320), repeat=2))
    for x, y in rng.sample(cells, rng.randint(2, 5)):
        radius = rng.randint(32, 60)
        colour = rng.choice(COLOURS)
        if corners := rng.choice((0, 3, 4, 6)):
            canvas.regular_polygon((x, y, radius), corners, fill=colour)
        else:
            canvas.circle((x, y), radius, colour)
    return "Describe each shape, its colour and its place.", "How are the shapes in this picture arranged?"


KINDS: tuple[Callable[[Canvas, random.Random], tuple[str, ...]], ...] = (
    *(bar_chart, notice, shapes, line_chart),
    *(receipt, pie_chart, notice, shapes),
)


def picture_rows(pictures: int, seed: int) -> Iterator[dict[str, Any]]:
    """Yield a row for each picture. Its question suits its kind, or in one case of three any picture."""
    rng = random.Random(seed)
    for draw in itertools.islice(itertools.cycle(KINDS), pictures):
        picture = Image.new("RGB", (SIDE, SIDE), rng.choice(BACKGROUNDS))
        questions = draw(ImageDraw.Draw(picture), rng)
        file = io.BytesIO()
        picture.quantize(16, Image.Quantize.FASTOCTREE).save(file, "PNG", optimize=True)
        question = rng.choice((*questions, rng.choice(ANY_PICTURE)))
        yield {
            "messages": [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
            ],
            "images": [{"bytes": file.getvalue(), "path": None}],
        }


def write_pictures(path: Path, pictures: int, seed: int) -> None:
    pq.write_table(pa.Table.from_pylist(list(picture_rows(pictures, seed))), path, compression="zstd")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pictures", type=int, default=160)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    write_pictures(args.out, args.pictures, args.seed)
    say(f"Wrote {args.pictures} pictures with their questions to {args.out}.")


if __name__ == "__main__":
    main()
