"""Tasks for Inspect, each with a solver that needs no model."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import exact
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import sandbox


@solver
def oracle(script: str) -> Solver:
    """Writes the sample's input to `/tmp/input`, and answers with what `script` prints."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        await sandbox().write_file("/tmp/input", state.input_text)
        done = await sandbox().exec(["sh", "-c", script])
        state.output.completion = done.stdout if done.success else done.stderr
        return state

    return solve


@task
def single() -> Task:
    return Task(
        dataset=[Sample(input=word, target=f"built {word}") for word in ("one", "two", "three")],
        solver=oracle("cat /built /tmp/input"),
        scorer=exact(),
        sandbox=("e2b", "single/Dockerfile"),
    )


@task
def compose() -> Task:
    return Task(
        dataset=[Sample(input="one", target="served one")],
        solver=oracle("wget -qO- server:8080/page && cat /tmp/input"),
        scorer=exact(),
        sandbox=("e2b", "compose/compose.yaml"),
    )
