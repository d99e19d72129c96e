"""`spout init --upgrade`, from a project that an older Spout wrote."""

import io
import logging
import zipfile
from codecs import BOM_UTF8

import pytest

from engine import SetupError
from engine.frontends.init import init, release
from engine.frontends.init.project import render
from engine.frontends.init.release import Release
from engine.frontends.init.requirements import pinned_requirements
from tests.unit.frontends.init.test_init import VERSION, WHEEL, built_wheel, contents, write

OLD_WHEEL = "cog_spout-0.0.9-py3-none-any.whl"
# The first release's heading and Dockerfile, with older versions.
OLD_HEADING = "# Spout and its pins. `spout init . --upgrade` rewrites everything from this line on."
OLD_DOCKERFILE = """\
# The RunPod worker. Cog builds its own image from cog.yaml.
# vLLM compiles kernels as it starts, so it needs the devel image. cuda-compat is for drivers that are too old.
FROM nvidia/cuda:12.8.1-devel-ubuntu24.04

RUN apt-get update \\
    && apt-get install -y --no-install-recommends cuda-compat-12-8 python3 python3-dev python3-venv \\
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1

WORKDIR /src
COPY requirements.txt .
COPY vendor vendor
RUN pip install --no-cache-dir -r requirements.txt
COPY . .

ENTRYPOINT ["python", "handler.py"]
"""
OLD_COG_YAML = """\
# The model and its settings are in predict.py.
build:
  gpu: true
  # vLLM's wheels are built for this CUDA. Cog would otherwise pick an older one.
  cuda: "12.8"
  python_version: "3.11"
  sdk_version: "{{ pins.cog }}"
  python_requirements: requirements.txt
  run:
    # Cog installs the newest coglet whatever the requirements say, and Spout's cancelling needs this one.
    - python -m pip install --no-cache-dir --break-system-packages coglet=={{ pins.coglet }}
predict: "predict.py:Predictor"
"""
OLD_PINS = "cog==0.9.0\ncoglet==0.9.0\ndropped==1.0\nnumpy==1.26.4\npydantic-core==2.0.0\nvllm==0.9.0\nzipp==3.0\n"
TOP = "# Add your own packages here.\n\n"


@pytest.fixture(scope="module")
def new():
    return Release.from_wheel(*built_wheel())


@pytest.fixture
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("engine.frontends.init.upgrade.make_wheel", built_wheel)
    monkeypatch.setattr(logging.getLogger("spout"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("spout"), "propagate", False)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as wheel:
        wheel.writestr("spout/requirements/gpu.txt", OLD_PINS)
        wheel.writestr("spout/frontends/init/files/Dockerfile.jinja", OLD_DOCKERFILE)
        wheel.writestr("spout/frontends/init/files/cog.yaml.jinja", OLD_COG_YAML)
    texts = Release.from_wheel(OLD_WHEEL, archive.getvalue()).files | {
        "requirements.txt": f"{TOP}{OLD_HEADING}\n./vendor/{OLD_WHEEL}\n{OLD_PINS}",
        "predict.py": "# Mine\n",
    }
    write(tmp_path, {f"vendor/{OLD_WHEEL}": archive.getvalue()} | {name: text.encode() for name, text in texts.items()})
    return tmp_path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def append(folder, data):
    with open(folder / "requirements.txt", "ab") as file:
        file.write(data)


def upgrade(folder, **options):
    """The project's files afterwards. A second upgrade must change none."""
    assert init({}, folder, upgrade=True, **options) == 0
    upgraded = contents(folder)
    init({}, folder, upgrade=True)
    assert contents(folder) == upgraded
    return upgraded


def test_an_unedited_project_becomes_a_new_one(folder, new, capsys, caplog):
    assert upgrade(folder, runpod=True) == {
        f"vendor/{WHEEL}": built_wheel()[1],
        "requirements.txt": (TOP + pinned_requirements(WHEEL, new.pins)).encode(),
        "predict.py": b"# Mine\n",
    } | {name: render(name).encode() for name in ("cog.yaml", "Dockerfile", "handler.py")}
    printed, now = capsys.readouterr().out, f"Spout {VERSION} with vLLM {new.pins['vllm']}"
    assert f"from Spout 0.0.9 with vLLM 0.9.0 to {now}." in printed and f"already has this {now}" in printed
    assert not caplog.text


@pytest.mark.parametrize(
    "lines",
    [
        b"emoji\n",
        b"emoji==2.0  # for the prompt\n\n# caf\xe9\n",
        b"--extra-index-url https://example.com/simple\n-e ./tools\n./vendor/mine-1-py3-none-any.whl\n",
        b"emoji==2.0 \\\n    --hash=sha256:00\n",
        b"mine @ git+https://example.com/mine.git#subdirectory=x\n",
        b"NumPy>=1.20\nvllm[audio]\n",
        b'numpy<2; python_version < "3.12"\nnumpy<2; sys_platform == "win32"\n# numpy<2\n',
        b"dropped==1.0\n",
    ],
)
def test_added_lines_stay(folder, new, lines):
    append(folder, lines)
    assert upgrade(folder)["requirements.txt"] == (TOP + pinned_requirements(WHEEL, new.pins)).encode() + lines


def test_lines_above_and_among_the_pins_stay(folder, new):
    edit(folder / "requirements.txt", "dropped==1.0\n", "  dropped==1.0 \nemoji\n")
    edit(folder / "requirements.txt", TOP, f"{TOP}arrow\n")
    assert upgrade(folder)["requirements.txt"].decode() == f"{TOP}arrow\n{pinned_requirements(WHEEL, new.pins)}emoji\n"


@pytest.mark.parametrize(("ending", "added"), [("zipp==3.0\n", b"emoji"), ("zipp==3.0", b"emoji\n")])
def test_a_missing_last_line_end(folder, new, ending, added):
    edit(folder / "requirements.txt", "zipp==3.0\n", ending)
    append(folder, added)
    assert upgrade(folder)["requirements.txt"].decode() == f"{TOP}{pinned_requirements(WHEEL, new.pins)}emoji\n"


def test_windows_files_keep_their_form(folder, new):
    def windows(text):
        return BOM_UTF8 + text.replace("\n", "\r\n").encode()

    expected = {name: new.files[name] for name in ("cog.yaml", "Dockerfile")}
    expected["requirements.txt"] = f"{TOP}{pinned_requirements(WHEEL, new.pins)}emoji\n"
    write(folder, {name: windows((folder / name).read_text()) for name in expected})
    append(folder, b"emoji\n")
    assert upgrade(folder).items() >= {name: windows(text) for name, text in expected.items()}.items()


@pytest.mark.parametrize(
    ("old", "own", "named"),
    [
        (TOP, "numpy==1.26.4\n", r"numpy==1.26.4 \(Spout's numpy is 2\.[\d.]+, and was 1.26.4\)"),
        ("numpy==1.26.4\n", "numpy==1.26.3\n", "numpy==1.26.3"),
        ("zipp==3.0\n", "zipp==3.0\nPydantic_Core < 2.1  # mine\nvllm<0.10\n", "Pydantic_Core < 2.1 .*; vllm<0.10"),
        (TOP, "numpy==1.26.4 \\\n  --hash=sha256:00\n", "numpy==1.26.4"),
        (TOP, 'numpy<2; python_version >= "3.12"\n', "numpy<2"),
    ],
)
def test_a_conflict_is_named_and_nothing_changes(folder, old, own, named):
    edit(folder / "requirements.txt", old, own)
    before = contents(folder)
    with pytest.raises(SetupError, match=f"from Spout 0.0.9 with vLLM 0.9.0 to Spout {VERSION} with vLLM .*: {named}"):
        init({}, folder, upgrade=True)
    assert contents(folder) == before


def test_a_plugin_moves_with_vllm(folder, caplog, monkeypatch):
    monkeypatch.setattr(release, "distributions", lambda name: [])
    edit(folder / "requirements.txt", TOP, "vllm-bnb-plugin==0.0.1\n")
    assert upgrade(folder)["requirements.txt"].startswith(b"vllm-bnb-plugin\n")
    assert "vllm-bnb-plugin==0.0.1 was pinned for vLLM 0.9.0" in caplog.text


def test_edits_to_the_build_stay_while_the_rest_moves(folder, new, caplog):
    edits = {
        "Dockerfile": [
            ("python3-venv \\", "python3-venv ffmpeg \\"),
            ("WORKDIR /src\n", "ENV MINE=1\nWORKDIR /src\n"),
            ('"handler.py"]\n', '"handler.py"]\nCMD ["--stream"]\n'),
        ],
        "cog.yaml": [('"\n  python_version', '"  # was cuda: 12.8\n  python_version'), ("\n  ", "\n    "), ('"', "'")],
    }
    expected = {name: new.files[name] for name in edits}
    for name, pairs in edits.items():
        for old, own in pairs:
            edit(folder / name, old, own)
            expected[name] = expected[name].replace(old, own)
    upgraded = upgrade(folder)
    assert {name: upgraded[name].decode() for name in edits} == expected and not caplog.text


def test_an_edit_in_the_way_stays_and_is_named(folder, caplog):
    edit(folder / "cog.yaml", '"3.11"', '"3.13"')
    edit(folder / "Dockerfile", "COPY . .", "COPY *.py .")
    upgraded = upgrade(folder)
    assert b'python_version: "3.13"' in upgraded["cog.yaml"] and b"\nCOPY *.py .\n" in upgraded["Dockerfile"]
    assert b"WORKER_USER" in upgraded["Dockerfile"] and b'"12.8"' not in upgraded["cog.yaml"]
    assert len(caplog.messages) == 2
    assert "cog.yaml keeps your python_version: 3.13" in caplog.text and "--chmod=755 . ." in caplog.text


def test_a_dockerfile_of_ones_own_is_left_alone(folder):
    own = b"FROM python:3.12\n\nWORKDIR /src\nCOPY . .\n"
    write(folder, {"Dockerfile": own})
    assert upgrade(folder)["Dockerfile"] == own


def test_an_interrupted_upgrade_can_be_run_again(folder):
    append(folder, b"emoji\n")
    old_wheel = (folder / "vendor" / OLD_WHEEL).read_bytes()
    whole = upgrade(folder)
    (folder / "vendor" / WHEEL).unlink()
    write(folder, {f"vendor/{OLD_WHEEL}": old_wheel})
    assert upgrade(folder) == whole


def test_without_the_old_wheel_it_guesses_nothing(folder, new):
    write(folder, {f"vendor/{OLD_WHEEL}": b"version https://git-lfs"})
    with pytest.raises(SetupError, match="no readable wheel.*delete all below"):
        init({}, folder, upgrade=True)
    edit(folder / "requirements.txt", OLD_PINS, "")
    assert upgrade(folder)["requirements.txt"].decode() == TOP + pinned_requirements(WHEEL, new.pins)


def test_refusals(folder):
    with pytest.raises(SetupError, match="edit predict.py"):
        init({"model": "acme/other"}, folder, upgrade=True)
    with pytest.raises(SetupError, match="is not from `spout init`"):
        init({}, folder / "vendor", upgrade=True)
    append(folder, "emoji\r\n".encode("utf-16-le"))
    with pytest.raises(SetupError, match="requirements.txt has text in UTF-16"):
        init({}, folder, upgrade=True)
