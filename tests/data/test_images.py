"""Images as data sets publish them, against what transformers' own processor makes of the same chat."""

import base64
import csv
import io
import json
import pickle
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import PIL.Image
import pytest

from grpo import InputError
from grpo.config.data import PYTHON_ROWS, DataSettings, Source
from grpo.data.sources import read_source
from grpo.runs.fingerprints import data_fingerprint
from rollout_workers.image_files import decode
from rollout_workers.vision import Processor
from tests.support.runs import plan_for, write_jsonl
from tests.support.seeing import FAMILIES, noise, plain_inputs

pytestmark = pytest.mark.quick
ASKED, FIRST, SECOND = "what is it?", noise(1), noise(2, (112, 84))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": ASKED}]}]


@pytest.fixture
def plan(seeing, tmp_path):
    (tmp_path / "set" / "pics").mkdir(parents=True)
    FIRST.save(tmp_path / "set" / "pics" / "a.png")
    SECOND.save(tmp_path / "set" / "pics" / "b c.bmp")

    def plan(rows, *overrides, model=None):
        path = write_jsonl(tmp_path / "set" / "rows.jsonl", rows) if isinstance(rows, list) else rows
        config = {"model": {"name": str(model or seeing("qwen2_5_vl"))}, "data": {"train": str(path)}}
        config |= {"rewards": [{"name": "regex", "pattern": "a"}], "rollout": {"max_new_tokens": 4}}
        return plan_for(config, ["rollout.engine=transformers", *overrides])

    return plan


def assert_shows(plan, images, question=ASKED, row=0, **settings):
    prompt, processor = plan.train[0].prompts[row], Processor(plan.engine_spec.vision)
    expected = plain_inputs(plan.model.folder, question, images, **settings)
    assert list(prompt.token_ids) == expected["input_ids"][0].tolist()
    pixels = [processor.pixels(pickle.loads(pickle.dumps(image)))["pixel_values"].flatten() for image in prompt.images]
    assert np.array_equal(np.concatenate(pixels), expected["pixel_values"].flatten())


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_are_the_processors_own(plan, seeing, family):
    rows = [{"prompt": ASKED, "images": ["pics/a.png", "pics/b c.bmp"]}, {"prompt": ASKED, "images": []}]
    found = plan(rows, model=seeing(family))
    assert_shows(found, [FIRST, SECOND])
    assert list(found.train[0].prompts[1].token_ids) == plain_inputs(seeing(family), ASKED, [])["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"do_resize": False, "max_image_size": {"longest_edge": 40}}),
        ("qwen2_5_vl", {"max_pixels": 3136, "min_pixels": 784}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
    ],
)
def test_the_processor_gets_its_settings_and_lengths_count_its_tokens(plan, seeing, family, settings):
    rows = [{"prompt": ASKED, "image": name} for name in ("pics/a.png", "pics/b c.bmp")]
    found, usual = (plan(rows, f"model.processor_kwargs={json.dumps(s)}", model=seeing(family)) for s in (settings, {}))
    assert_shows(found, [SECOND], row=1, **settings)
    assert len(found.train[0].prompts[1].token_ids) != len(usual.train[0].prompts[1].token_ids)
    assert found.engine_spec.max_length >= len(found.train[0].prompts[1].token_ids) + 4


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "Image": " pics/a.png"},
        {"prompt": ASKED, "image": "pics\\a.png"},
        {"prompt": ASKED, "image": url(FIRST)},
        {"prompt": ASKED, "image": url(FIRST).partition(",")[2]},
        {"prompt": ASKED, "images": [{"bytes": None, "path": "pics/a.png"}]},
        {"prompt": [{"role": "user", "content": f"<image>{ASKED}"}], "images": [{"image": "pics/a.png"}]},
        {"prompt": f"<image 1>{ASKED}", "images": '["pics/a.png"]'},
        {"prompt": ASKED, "image": str({"bytes": saved(FIRST), "path": None})},  # as in a CSV file from `datasets`
        {"prompt": chat({"type": "image"}), "image": "pics/a.png"},
        {"prompt": chat({"type": "image", "image": "pics/a.png"})},
        {"prompt": json.dumps(chat({"type": "image", "url": url(FIRST)}))},
        {
            "messages": [
                *chat({"type": "image_url", "image_url": {"url": url(FIRST)}}),
                {"role": "assistant", "content": "a"},
            ]
        },
    ],
)
def test_each_form_of_a_row_gives_the_same_prompt(plan, row):
    assert_shows(plan([row]), [FIRST])


@pytest.mark.parametrize("kind", ["parquet", "saved", "csv"])
def test_other_files(plan, tmp_path, kind):
    path = tmp_path / "set" / f"rows.{kind}"
    table = datasets.Dataset.from_dict({"question": [ASKED], "images": [[FIRST, SECOND]]})
    if kind == "csv":
        with path.open("w") as file:
            csv.writer(file, delimiter=";").writerows([["question", "images"], [ASKED, ["pics/a.png", url(SECOND)]]])
    else:
        table.to_parquet(path) if kind == "parquet" else table.save_to_disk(path)
    assert_shows(plan(path), [FIRST, SECOND])


@pytest.mark.parametrize("template", ["what is it?", "<image>what is it?"])
def test_a_template_may_be_the_whole_prompt(plan, template):
    assert_shows(plan([{"photo": "pics/a.png"}], f"data.prompt_template={template}", "data.image_field=photo"), [FIRST])


def test_a_template_that_reads_only_parts_is_given_every_message_as_parts(plan, seeing, tmp_path):
    template = shutil.copytree(seeing("qwen2_5_vl"), tmp_path / "model") / "chat_template.jinja"
    template.write_text(template.read_text().replace("{{ m.content }}", ""))
    rows, system = [{"prompt": ASKED, "image": "pics/a.png"}, {"prompt": ASKED}], "data.system_prompt=be brief"
    ours, usual = (plan(rows, system, model=model).train[0].prompts for model in (template.parent, None))
    assert [prompt.token_ids for prompt in ours] == [prompt.token_ids for prompt in usual]


def test_an_image_goes_before_a_template_or_where_it_says(plan):
    rows = [{"prompt": "it", "image": "pics/a.png"}, {"prompt": "it"}]
    assert_shows(plan(rows, "data.prompt_template=what is {prompt}?"), [FIRST])
    found = plan(rows, "data.prompt_template=see <image> {prompt}")
    seen, unseen = (found.model.tokenizer.decode(list(prompt.token_ids)) for prompt in found.train[0].prompts)
    assert ("user:see <|vision_start|>" in seen, "user:see  it<end>" in unseen) == (True, True)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_sizes_that_are_taken_to_tile_alike_do(plan, seeing, family):
    processor = Processor(plan([{"prompt": ASKED, "image": "pics/a.png"}], model=seeing(family)).engine_spec.vision)
    sizes = [tuple(size) for size in np.random.default_rng(0).integers(5, 200, (150, 2)).tolist()]
    found = {(processor.tiling(size), processor.written(size)) for size in [*sizes, (64, 32), (65, 32), (64, 33)]}
    assert len(dict(found)) == len(found) > 2


def test_files_are_decoded_as_a_viewer_shows_them():
    def pixel(image, kind="PNG", **options):
        return decode(saved(image, kind, **options)).getpixel((0, 0))

    palette = PIL.Image.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    assert pixel(PIL.Image.new("L", (2, 2), 9)) == (9, 9, 9)
    assert pixel(PIL.Image.new("I;16", (2, 2), 100 * 257)) == (100, 100, 100)
    assert (pixel(palette), pixel(palette, transparency=1)) == ((10, 20, 30), (255, 255, 255))
    assert pixel(PIL.Image.new("RGBA", (2, 2), (255, 0, 0, 128))) == (255, 127, 127)
    assert pixel(PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG") == pytest.approx((255, 0, 0), abs=2)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # the camera was turned a quarter to the right
    assert decode(saved(SECOND.rotate(90, expand=True), exif=exif)).tobytes() == SECOND.tobytes()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"image": "pics/none.png"}, "'pics/none.png' cannot be used, as there is no file"),
        ({"image": "cut.png"}, "it is damaged"),
        ({"image": "rows.jsonl"}, "in none of the formats"),
        ({"image": "data:image/png;base64,AAAA"}, "damaged"),
        ({"image": "huge.png"}, "9,000 × 8,000 pixels, and the limit is 64,000,000"),
        ({"image": "thin.png"}, "refuses an image of 900 × 2 pixels"),
        ({"image": "http://127.0.0.1:1/a.png"}, "only if data.fetch_images is true"),
        ({"image": 5}, "it is no path"),
        ({"prompt": "is <image> blue?", "image": ""}, "asks for an image, and the row has none"),
        ({"image": "pics/a.png", "prompt": "<image> or <image>?"}, "places for 2 images, and the row has 1"),
        ({"prompt": chat({"type": "image"})}, "places for 1 images, and the row has 0"),
        ({"prompt": "what is <|video_pad|> or <|image_pad|> ```?"}, "takes for an image"),
    ],
)
def test_a_bad_image_is_named_with_its_row(plan, tmp_path, cells, message):
    (tmp_path / "set" / "cut.png").write_bytes(saved(FIRST)[:-60])
    PIL.Image.new("1", (900, 2)).save(tmp_path / "set" / "thin.png")
    if cells.get("image") == "huge.png":
        PIL.Image.new("1", (9000, 8000)).save(tmp_path / "set" / "huge.png")
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2") as raised:
        plan([{"prompt": ASKED, "image": "pics/a.png"}, {"prompt": ASKED} | cells])
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("cells", "template", "message"),
    [
        ({"image": np.zeros((4, 4, 3)).tolist()}, "{prompt}", "it is no path"),
        ({"image": "pics/a.png"}, "{image} {prompt}", "Write <image> there"),
        ({"image": "pics/a.png"}, "<image> or <image>? {prompt}", "places for 2 images"),
        ({"image": "pics/a.png", "image_2": "pics/b c.bmp"}, "{prompt}", "would never see"),
    ],
)
def test_no_image_is_quietly_left_out(plan, cells, template, message):
    with pytest.raises(InputError, match=message):
        plan([{"prompt": ASKED} | cells], f"data.prompt_template={json.dumps(template)}")


def test_a_data_set_from_python_gives_its_files_undecoded():
    rows = datasets.Dataset.from_dict(
        {"prompt": [ASKED] * 2, "image": [{"bytes": saved(FIRST, "JPEG")}, {"bytes": b"no"}]}
    )
    (source := Source(path=PYTHON_ROWS)).attach_rows(rows.cast_column("image", datasets.Image()))
    (table,) = read_source(source, DataSettings(train="a.jsonl"), held_out=False)
    assert [bytes(cells["image"]["bytes"]) for _, cells in table.rows] == [saved(FIRST, "JPEG"), b"no"]


def test_an_address_is_fetched_once_and_only_on_request(plan, tmp_path, monkeypatch):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    asked = []
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "set")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [{"prompt": ASKED, "image": f"http://127.0.0.1:{server.server_port}/pics/a.png"}] * 2
        with pytest.raises(InputError, match="fetch_images"):
            plan(rows)
        assert not asked
        assert_shows(plan(rows, "data.fetch_images=true"), [FIRST], row=1)
        server.shutdown()
    assert asked == ["/pics/a.png"]


def test_a_model_that_cannot_see_is_refused(plan, tiny, seeing):
    rows = [{"prompt": "a text"}, {"prompt": ASKED, "image": "pics/a.png"}]
    for architecture, cause in (("qwen3", "it reads only text"), ("mistral3", "not supported for mistral3")):
        with pytest.raises(InputError, match=f"line 2 has an image that .* would never see, as .*{cause}"):
            plan(rows, model=tiny(architecture))
    with pytest.raises(InputError, match="no setting do_splitting"):
        plan(rows, "model.processor_kwargs.do_splitting=false")
    without = plan(rows, "data.image_field=false", model=tiny())
    assert (len(without.train[0].prompts), without.engine_spec.vision) == (2, None)
    assert len(plan(rows, "data.keep={image: null}", model=tiny()).train[0].prompts) == 1


def test_the_held_out_split_and_the_fingerprint_go_by_the_pixels(plan, tmp_path):
    for number in range(20):
        noise(number).save(tmp_path / "set" / f"{number}.png")
        noise(number).save(tmp_path / "set" / f"copy-{number}.bmp")
    rows = [{"prompt": "2 of what?", "image": n} for k in range(20) for n in (f"{k}.png", f"copy-{k}.bmp")]

    def digests(sets):
        return [prompt.images[0].digest for prompt in sets[0].prompts]

    for by in ("text", "numbers"):
        found = plan(rows, "data.eval_fraction=0.25", f"data.hold_out_by={by}")
        assert (len(digests(found.held_out)), {*digests(found.held_out)} & {*digests(found.train)}) == (10, set())
    held_out = write_jsonl(tmp_path / "set" / "eval.jsonl", [{"prompt": "2 of what?\n<image>", "image": url(noise(3))}])
    assert len(digests(plan(rows, f"data.eval={held_out}").train)) == 38
    before, moved = plan(rows[::2]), plan(rows[1::2])
    noise(99).save(tmp_path / "set" / "7.png")
    assert data_fingerprint(before.train) == data_fingerprint(moved.train) != data_fingerprint(plan(rows[::2]).train)
    with pytest.raises(RuntimeError, match=r"line 8 has changed or gone"):
        Processor(before.engine_spec.vision).pixels(before.train[0].prompts[7].images[0])


def test_the_control_shows_every_row_another_image(plan):
    rows = [{"prompt": f"{ASKED} {n}", "image": url(noise(n // 2, (56, 28 * (1 + n // 2))))} for n in range(8)]
    found, other_seed = (plan(rows, "control=shuffled-images", f"train.seed={seed}").train[0] for seed in (0, 2))
    own, shown = ([prompt.images[0].digest for prompt in each] for each in (found.prompts, found.trained_on))
    assert sorted(own) == sorted(shown) != [prompt.images[0].digest for prompt in other_seed.trained_on] != shown
    assert not any(a == b for a, b in zip(own, shown, strict=True))
    assert [prompt.problem.content[-1] for prompt in found.trained_on] == list("01234567")
    with pytest.raises(InputError, match="needs images"):
        plan([{"prompt": ASKED}], "control=shuffled-images")


PEAK = """
import sys
from tests.support.runs import plan_for
plan_for({"model": {"name": sys.argv[1]}, "data": {"train": sys.argv[2]}, "rollout": {"max_new_tokens": 4},
          "rewards": [{"name": "regex", "pattern": "a"}]})
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["paths.jsonl", "inline.jsonl", "bytes.parquet"])
def test_ten_times_the_rows_take_little_more_memory(seeing, tmp_path, kind):
    """The larger set has 600 MB of images."""

    def cell(number):
        data = saved(
            PIL.Image.fromarray(np.random.default_rng(number).integers(0, 256, (200, 200, 3), np.uint8)), "BMP"
        )
        if kind == "paths.jsonl":
            (tmp_path / f"{number}.bmp").write_bytes(data)
            return f"{number}.bmp"
        return (
            {"bytes": data, "path": None}
            if "parquet" in kind
            else f"data:image/bmp;base64,{base64.b64encode(data).decode()}"
        )

    peaks = []
    for count in (500, 5000):
        rows, path = [{"prompt": ASKED, "image": cell(number)} for number in range(count)], tmp_path / kind
        datasets.Dataset.from_list(rows).to_parquet(path, batch_size=100) if "parquet" in kind else write_jsonl(
            path, rows
        )
        peaks.append(int(subprocess.check_output([sys.executable, "-c", PEAK, seeing("qwen2_5_vl"), path])))
    print(kind, peaks)
    assert peaks[1] < 1.2 * peaks[0]
