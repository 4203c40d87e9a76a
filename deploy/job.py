"""A job that has only the SDK: it streams batches through the service and checks the answers.

KERNELSERVE_URL and KERNELSERVE_API_KEY say where the service is.
"""

import uuid

import numpy as np

from kernelserve_client import Client

BATCHES = 200


def main() -> None:
    random = np.random.default_rng(0)
    weights = random.standard_normal((256, 64), np.float32)
    batches = random.standard_normal((BATCHES, 32, 256), np.float32)

    with Client() as ks:
        # Any stateless replica may get these calls, and is sent the constant if it lacks it.
        constant = ks.put(weights)
        results = ks.map(lambda batch: ks.matmul(batch, constant), batches, concurrency=4)

        # These go to the replica that holds the variables.
        total = ks.variable(f"job-{uuid.uuid4()}", np.zeros((32, 64), np.float32))
        try:
            for result in results:
                ks.axpy(result.out, total, alpha=1 / BATCHES, in_place=True)
            mean = total.read()
        finally:
            total.delete()

    np.testing.assert_allclose(mean, batches.mean(axis=0) @ weights, atol=1e-4)
    print(f"The mean of {BATCHES} matmuls matches NumPy's.")


if __name__ == "__main__":
    main()
