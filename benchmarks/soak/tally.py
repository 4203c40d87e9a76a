"""Makes calls, checks their answers and counts how they ended."""

import sys
from collections import Counter
from collections.abc import Awaitable
from typing import Any

import numpy as np

from benchmarks import reference
from benchmarks.cases import Case
from kernelserve_client import AsyncClient, KernelserveError

RIGHT, WRONG, REFUSED, CANCELLED = "right", "wrong", "refused with 429", "cancelled"
MOST_COMPLAINTS = 10


class Tally(Counter[str]):
    async def call(
        self, client: AsyncClient, case: Case, inputs: dict[str, Any], wanted: np.ndarray
    ) -> None:
        async def checked() -> None:
            result = await client.call(case.op, inputs, case.attrs, [case.output])
            reference.check(case.name, result[case.output], wanted, case.dtype)

        await self.count(checked())

    async def count(self, call: Awaitable[None]) -> None:
        """`call` checks its own answer."""
        try:
            await call
        except reference.WrongAnswerError as error:
            self._complain(WRONG, str(error))
        except KernelserveError as error:
            if error.status == 429:
                self[REFUSED] += 1
            else:
                self._complain(f"failed with {error.status or 'no reply'}", str(error))
        except TimeoutError:
            self[CANCELLED] += 1
        else:
            self[RIGHT] += 1

    def only(self, *endings: str) -> bool:
        """Whether each of these endings came up, and no other."""
        return self.keys() == set(endings)

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {ending}" for ending, count in self.most_common())

    def _complain(self, ending: str, message: str) -> None:
        self[ending] += 1
        if self[ending] <= MOST_COMPLAINTS:
            print(message, file=sys.stderr)
