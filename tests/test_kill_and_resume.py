"""The one kill that every test run makes. tests/test_survival.py has the many others."""

import grpo
from tests.support.survival import PAUSING_IN_SAVES, Run, outcome, survival_config


def test_a_run_that_is_killed_during_a_save_resumes_to_the_bit(tiny, tmp_path, warm_processes, capfd):
    config, settings = survival_config(tiny(), tmp_path), ["train.steps=7"]
    with Run(config, tmp_path / "killed", *settings, program=PAUSING_IN_SAVES) as run:
        run.pause_at("save-6")
        run.process.kill()
    assert any(run.path.glob("checkpoints/.step-000006.*/model/*.safetensors"))
    assert not (run.path / "checkpoints" / "step-000006").exists()

    grpo.train(config, [*settings, f"output_dir={run.path}"], resume=True)
    assert "Resuming after step 4" in capfd.readouterr().err
    assert not any(run.path.glob("checkpoints/.*"))
    expected = outcome(grpo.train(config, [*settings, f"output_dir={tmp_path}/steady"]).output_dir)
    assert all(row["grad_norm"] > 0.1 for row in expected["metrics"])
    assert any(row["groups/thinned"] for row in expected["metrics"][4:])
    assert outcome(run.path) == expected
