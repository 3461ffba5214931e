import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from crispseg.service.cli import segment
from crispseg.service.cli.main import COMMANDS, parse_command_line

from helpers.cli import run_command
from helpers.server import CRISPSEG_COMMAND


def parse_arguments(command_line):
    return parse_command_line(command_line.split())[1]


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", *CRISPSEG_COMMAND[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "segment" in result.stdout
    assert "pydantic" in imported_modules
    assert not {"torch", "numpy", "fastapi"} & imported_modules


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_options_of_each_command(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        run_command(command, "--help")
    assert "--device" in capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_valid_examples(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        run_command(command, "--help")
    examples = capsys.readouterr().out.partition("\nexamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        assert parse_command_line(example.split()[1:])[0] is COMMANDS[command]


def test_version_prints_the_installed_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command("--version")
    assert capsys.readouterr().out == f"crispseg {version('crispseg')}\n"


def test_parse_command_line_fills_nested_models():
    arguments = parse_arguments("refine a b --logits scores --out out --stretch --max-side 40 --max-pixels 9")
    assert arguments.images == [Path("a"), Path("b")]
    assert arguments.logits == Path("scores")
    assert arguments.overwrite is False
    assert arguments.options.model_dump(exclude_unset=True) == {"stretch": True, "max_side": 40}
    assert arguments.settings.max_pixels == 9


def test_parse_command_line_keeps_every_repeated_classes_option():
    assert parse_arguments("segment a --out out --classes cat,dog --classes car").options.classes == "cat,dog,car"
    assert parse_arguments("eval data --classes background --classes leaf").classes == "background,leaf"


@pytest.mark.parametrize("command_line", ["serve", "serve-ray", "segment a --out out", "eval data"])
def test_parse_command_line_prefers_an_option_to_its_variable(monkeypatch, command_line):
    monkeypatch.setenv("CRISPSEG_MODEL", "from-variable")
    assert parse_arguments(command_line).settings.get_single_model() == "from-variable"
    assert parse_arguments(f"{command_line} --model from-option").settings.get_single_model() == "from-option"


@pytest.mark.parametrize(
    "command_line",
    [
        "",
        "segment a",
        "segment --out out",
        "segment a --out out --port 1",
        "refine a --out out",
        "refine a --out out --masks masks --logits scores",
    ],
)
def test_main_exits_with_2_for_an_unknown_or_missing_argument(command_line):
    with pytest.raises(SystemExit, match="2"):
        run_command(*command_line.split())


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("segment a --out out --format gif", "--format must be 'png', "),
        ("segment a --out out --hue nan", "--hue must be a finite number"),
        ("segment a --out out --hue 8", "--hue must be at most 7\n"),
        ("segment a --out out --crf-side wide", "--crf-side must be an integer"),
        ("segment a --out out --network-side 0", "--network-side must be auto, full, or an integer"),
        ("eval data --ignore 1,x,y", "--ignore must be an integer\n"),
        ("serve --port 65536 --workers 0", "--port must be at most 65535; --workers must be at least 1"),
        ("serve --api-key=", "--api-key: the key is blank"),
    ],
)
def test_main_names_the_option_of_an_invalid_value(capsys, command_line, expected):
    assert run_command(*command_line.split()) == 1
    message = capsys.readouterr().err
    assert message.startswith(f"crispseg: {expected}")
    assert message.count("\n") == 1


def test_main_names_an_unknown_option(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_command("serve", "--color", "red")
    assert "unknown argument '--color': see `crispseg serve --help`" in capsys.readouterr().err


def test_main_names_the_variable_of_an_invalid_value(capsys, monkeypatch):
    monkeypatch.setenv("CRISPSEG_MAX_PIXELS", "many")
    assert run_command("serve") == 1
    assert capsys.readouterr().err == "crispseg: CRISPSEG_MAX_PIXELS must be an integer\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_main_shows_hub_progress_bars_only_on_a_terminal(is_terminal):
    code = (
        "import sys; from crispseg.service.cli.main import main\n"
        f"sys.stderr.isatty = lambda: {is_terminal}\n"
        "main(['serve', '--port', 'invalid'])\n"
        "from huggingface_hub.utils import are_progress_bars_disabled; print(are_progress_bars_disabled())"
    )
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_DISABLE_PROGRESS_BARS"}
    result = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, env=environment)
    assert result.stdout == f"{not is_terminal}\n"


def test_main_returns_130_when_interrupted(monkeypatch):
    def interrupt(arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(segment, "run", interrupt)
    assert run_command("segment", "a", "--out", "out") == 130
