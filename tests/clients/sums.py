"""A taskset for verifiers: `vf-validate sums`."""

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    last: int


class Sum(vf.Task[SumData]):
    async def setup(self, trace: vf.Trace, runtime: vf.Runtime) -> None:
        numbers = "".join(f"{n}\n" for n in range(1, self.data.last + 1))
        await runtime.write("numbers", numbers.encode())

    async def validate(self, runtime: vf.Runtime) -> bool:
        solution = "awk '{ sum += $1 } END { print sum }' numbers >sum"
        solved = await runtime.run_program(["sh", "-c", solution], {})
        return solved.exit_code == 0 and await self.is_solved(runtime)

    @vf.reward(weight=1.0)
    async def reward(self, runtime: vf.Runtime) -> float:
        return float(await self.is_solved(runtime))

    async def is_solved(self, runtime: vf.Runtime) -> bool:
        answer = await runtime.run(["cat", "sum"], {})
        return answer.stdout.strip() == str(sum(range(self.data.last + 1)))


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    def load(self) -> list[Sum]:
        return [Sum(SumData(prompt="Add up `numbers` in `sum`.", last=n)) for n in (10, 20, 30)]
