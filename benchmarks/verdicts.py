"""The line that every benchmark prints for a target."""


def verdict(target, measured, met):
    print(f"{'met ' if met else 'MISS'}  {target}: {measured}", flush=True)
