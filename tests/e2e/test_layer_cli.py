"""`aenv layer`."""

import hashlib
import json
import subprocess
import tarfile

import pytest

from harness import aenv_binary
from harness.paths import repository

LAYER = repository() / "overlaybd/tests/fixtures/v1.lsmt"
POINTER = repository() / "lib/layerstore/fixtures/pointer-v1"


def layer(*args):
    return subprocess.run([aenv_binary(), "layer", *args], env={}, capture_output=True, text=True)


def inspect(*paths):
    result = layer("inspect", "--output", "json", *paths)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def flatten(directory, *inputs):
    result = layer("flatten", "--output", directory / "raw", *inputs)
    assert result.returncode == 0, result.stderr
    return (directory / "raw").read_bytes()


@pytest.fixture
def packed(tmp_path):
    assert layer("pack", "--output", tmp_path / "packed", LAYER).returncode == 0
    return tmp_path / "packed"


def test_a_packed_layer_is_a_tar_archive_that_holds_the_same_disk(tmp_path, packed):
    before, after = inspect(LAYER, packed)
    assert (before["tar"], before["zfile"]) == (False, None)
    assert (after["tar"], after["zfile"]["codec"], after["uuid"]) == (True, "zstd", before["uuid"])
    assert after["digest"] == "sha256:" + hashlib.sha256(packed.read_bytes()).hexdigest()
    assert "tar > ZFile > LSMT" in layer("inspect", packed).stdout
    with tarfile.open(packed) as archive:
        (tmp_path / "member").write_bytes(archive.extractfile("overlaybd.commit").read())
    assert flatten(tmp_path, tmp_path / "member") == flatten(tmp_path, LAYER)


def test_pack_takes_a_codec_and_a_block_size(tmp_path):
    def pack(*options):
        return layer("pack", "--output", tmp_path / "out", *options, LAYER)

    assert pack("--codec", "lz4", "--block-size", "4096", "--no-tar").returncode == 0
    [found] = inspect(tmp_path / "out")
    assert not found["tar"]
    assert (found["zfile"]["codec"], found["zfile"]["block_size"]) == ("lz4", 4096)
    assert "block size is 65536" in pack("--block-size", "65536").stderr
    assert "needs a codec" in pack("--codec", "none", "--block-size", "4096").stderr


def test_inspect_names_the_file_and_offset_of_damage_and_goes_on(packed):
    damaged = bytearray(packed.read_bytes())
    damaged[2060] ^= 1
    packed.write_bytes(damaged)
    result = layer("inspect", packed, LAYER)
    assert result.returncode == 1
    assert f"{packed} is damaged" in result.stderr and "offset 2048" in result.stderr
    assert result.stdout.startswith(str(LAYER))


def test_an_image_config_is_described_and_flattened(tmp_path, packed):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"lowers": [{"file": packed.name}]}))
    assert inspect(config)[0]["config"]["lowers"] == [{"file": "packed"}]
    assert flatten(tmp_path, config) == flatten(tmp_path, LAYER)
    assert "give it alone" in layer("flatten", "--output", tmp_path / "raw", LAYER, config).stderr
    assert "also an input" in layer("flatten", "--output", config, config).stderr


def test_a_pointer_is_described_and_not_taken_for_a_layer(tmp_path):
    [found] = inspect(POINTER)
    assert (found["kind"], found["size"]) == ("pointer", 5)
    assert found["registry"] == "registry.test/team/image"
    assert "remote layer" in layer("flatten", "--output", tmp_path / "raw", POINTER).stderr
