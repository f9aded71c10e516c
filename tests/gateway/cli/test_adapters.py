"""`tidegate load` and `unload`, and what `status` and `history` show of adapters."""

import re
import sys

import pytest

from gateway.cli.adapters import UnloadSettings, unload
from gateway.cli.main import main
from loadtest.harness.adapters import write_adapter
from tidegate.runtime.lifetime import Fatal


def test_an_adapter_is_loaded_listed_and_unloaded(
    fleet, checkpoints, monkeypatch, capsys, tmp_path
):
    fleet.start(enable_lora=True)
    write_adapter(tmp_path / "lora", fleet.model)
    monkeypatch.chdir(tmp_path)

    def tidegate(command, *arguments):
        url = f"--url={fleet.gateway.url}"
        monkeypatch.setattr(sys, "argv", ["tidegate", command, url, *arguments])
        main()
        return capsys.readouterr().out

    assert tidegate("load", "[b]pirate", "lora", "--version=v1") == "loaded [b]pirate as v1\n"
    assert re.search(rf"\[b\]pirate +v1 +{tmp_path}/lora +1", tidegate("status"))
    assert "the adapters stay" in tidegate("update", str(checkpoints["v1"]))
    assert "the adapters stay" in tidegate("rollback")
    assert tidegate("unload", "[b]pirate") == "unloaded [b]pirate\n"
    assert "pirate" not in tidegate("status")
    history = tidegate("history")
    assert re.search(r"\[b\]pirate .* unloaded *\n(.*\n){2}.*\[b\]pirate +v1 .* loaded", history)

    assert tidegate("unload", "[b]pirate", "--if-loaded") == "[b]pirate was not loaded\n"
    with pytest.raises(Fatal, match="no adapter is named 'pirate'"):
        unload("pirate", UnloadSettings(url=fleet.gateway.url))
