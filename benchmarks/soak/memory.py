"""Whether a server's memory has levelled off."""

from statistics import median

from benchmarks.soak import Finding

ALLOWED_GROWTH = 1.05
MIB = 1 << 20


def level(readings: list[int], when: str) -> Finding:
    """Compares the first and the last quarter of the readings."""
    requirement = f"Memory grows by at most {ALLOWED_GROWTH - 1:.0%} {when}"
    quarter = len(readings) // 4
    if not quarter:
        return Finding(requirement, "too few readings to tell", False)
    early, late = median(readings[:quarter]), median(readings[-quarter:])
    found = f"{early / MIB:.0f} MiB, then {late / MIB:.0f} MiB; {max(readings) / MIB:.0f} at most"
    return Finding(requirement, found, late <= early * ALLOWED_GROWTH)
