"""What a lesson calls to start, and to ask whether an optional cell can run."""

import os

from helpers.errors import CourseError


def begin(model: str | None = None) -> None:
    """Silence library chatter, set the chart style, and say what runs: the default, or `model` on the CPU."""
    from helpers.display import quiet_libraries
    from helpers.machine import default_device, default_dtype, device_name, dtype_name
    from helpers.measure.charts import use_style
    from helpers.models import is_random, model_name

    quiet_libraries()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    use_style()
    chosen = f"{model_name()} in {dtype_name(default_dtype())}"
    print(f"{model or chosen} on {device_name('cpu' if model else default_device())}")
    if is_random(model or model_name()):
        print("Random weights: timings are true, but text, characters per second and quality mean nothing.")


def have(engine: str) -> bool:
    """Whether this kernel can run `engine`. If not, say why in one line and let the lesson go on."""
    from helpers.availability import why_missing

    reason = why_missing(engine, in_this_process=True)
    if reason is None:
        return True
    if {engine, engine.partition("+")[0]} & set(os.environ.get("TPS_REQUIRE", "").split(",")):
        raise CourseError(f"{engine} is required, and it {reason}.")
    print(f"Skipped: {'this cell' if engine == 'cuda' else engine} {reason}.")
    if log := os.environ.get("TPS_SKIP_LOG"):
        with open(log, "a", encoding="utf-8") as file:
            file.write(f"{engine} {reason}\n")
    return False
