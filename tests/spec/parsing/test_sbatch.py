import pytest


@pytest.mark.parametrize(
    ("written", "options"),
    [
        ("p: gpu, -N: 2, --mem: 4G", {"partition": "gpu", "nodes": "2", "mem": "4G"}),
        ("gpus_per_node: a100:8", {"gpus-per-node": "a100:8"}),
        (
            "hold: , requeue: no, exclusive: true",
            {"hold": True, "requeue": False, "exclusive": True},
        ),
        ("exclusive: user, mem: false", {"exclusive": "user", "mem": False}),
        ("mail-type: [END, FAIL], C: [a|b]", {"mail-type": "END,FAIL", "constraint": "[a|b]"}),
        ("part: gpu, comment: 'true'", {"partition": "gpu", "comment": "true"}),
        ("site_plugin: 1, container-image: x", {"site_plugin": "1", "container-image": "x"}),
    ],
)
def test_options_get_their_long_names(read, written, options):
    assert read(f"  sbatch: {{{written}}}").trainer.sbatch == options


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("partiton: gpu", "Did you mean partition?"),
        ("tiem: 5", "Did you mean time?"),
        ("memory: 4G", "Did you mean mem?"),
        ("p: a, partition: b", "second time"),
        ('comment: "a\\nrm x"', "one line"),
        ("--mem=4G: ", "name: value"),
        ("partition: ", "needs a value"),
        ("hold: 3", "is a flag"),
        ("dependency: singleton", "would wait for nothing"),
        ("quiet: true", "the job's id"),
        ("array: 0-3", "rollout.backend"),
        ("o: x.log", "hpc-rl logs"),
        ("outp: x.log", "hpc-rl logs"),
        ("wrap: ls", "cluster.setup"),
        ("test_only: true", "submit --test-only"),
    ],
)
def test_refused_option_comes_with_its_fix(refusal, written, message):
    text = refusal(f"  sbatch: {{{written}}}")
    assert text.startswith("my jobs/job.yaml:8: trainer.sbatch.")
    assert message in text
