"""YAML's syntax, encodings and limits."""

from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpc_rl.errors import BadInput
from hpc_rl.spec.load import load_job
from tests.spec.conftest import MINIMAL

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


def test_a_mappings_own_keys_win_over_those_merged_from_an_anchor(read):
    job = read("  sbatch: &s {qos: a, mem: 1G}\ncluster:\n  sbatch: {qos: b, <<: *s}")
    assert job.cluster.sbatch == {"qos": "b", "mem": "1G"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_file_saved_on_windows_reads_the_same(read, folder, encoding):
    expected = read("name: café\n")
    (folder / "job.yaml").write_text(f"\ufeff{MINIMAL}name: café\n", encoding, newline="\r\n")
    assert load_job(folder / "job.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ntrainer:\n\tsteps: 3\n", ":3: .* a tab"),
        ("name:\xa0a\nseed: 1\n", ":1: .* no-break space"),
        ("```yaml\nseed: 1\n```\n", ":1: .* Markdown fence"),
    ],
)
def test_what_pasting_brings_along_is_named(folder, text, message):
    (folder / "pasted.yaml").write_text(text)
    with pytest.raises(BadInput, match=message):
        load_job(folder / "pasted.yaml")


def test_legacy_encoding_is_refused_at_its_line(folder):
    (folder / "job.yaml").write_text(MINIMAL + "name: café\n", "latin-1")
    with pytest.raises(BadInput, match=r"job\.yaml:8: .*UTF-8"):
        load_job(folder / "job.yaml")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("#" * 2**20, "1 MB"),
        ("a: " + "[" * 10**5, "nest"),
        (BOMB, "aliases"),
        ("a: &a [*a]", "&a"),
    ],
    ids=["size", "nesting", "aliases", "cycle"],
)
def test_runaway_file_is_refused(refusal, lines, message):
    assert message in refusal(lines)


@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None, max_examples=40
)
@given(
    key=st.sampled_from(
        ["seed", "run_dir", "model", "callbacks", "trainer.step_timeout", "cluster.sbatch", "data"]
    ),
    value=st.text(" \n\0:-_.,[]{}&*!'\"$~/#019ae"),
)
def test_any_value_loads_or_is_refused_without_a_crash(read, key, value):
    with suppress(BadInput):
        read("", f"{key}={value}")
    with suppress(BadInput):
        read(f"{key}: {value}")
