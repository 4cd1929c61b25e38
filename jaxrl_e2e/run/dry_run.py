def report(plan, devices, console):
    raise NotImplementedError
