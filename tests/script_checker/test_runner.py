from mountaincar_ppo.script_checker.runner import RETAINED_OUTPUT_BYTES, ScriptJob
from tests.script_checker.helpers import SHORT_RUN, create_runner


def test_long_output_is_truncated_to_tail(script):
    source = (
        "import os, time\n"
        "os.write(1, b'x' * 9_000_000)\n"
        f"while not {RETAINED_OUTPUT_BYTES} < os.fstat(1).st_size < 9_000_000: time.sleep(0.01)\n"
        "print('\\nthe end')"  # Output that is written during the truncation may be lost.
    )
    runner = create_runner(script(source))
    outputs = []
    job = ScriptJob(runner, SHORT_RUN)
    runner.run_jobs([job], lambda job, _: outputs.append(job.output_path.read_text()))
    assert len(outputs[0]) < 2.1 * RETAINED_OUTPUT_BYTES
    assert outputs[0].endswith("x\nthe end\n")
