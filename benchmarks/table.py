"""The table in which this package stands beside its peers."""


def header():
    print("| Work | Side | Median | Each | Our speed ÷ its | Also |\n" + "|---" * 6 + "|")


def row(work, side, median, each, ratio, notes):
    """`ratio` is None in our own row."""
    cells = [work, side, median, ", ".join(each), f"{ratio:.2f}" if ratio else "", "; ".join(notes)]
    print(f"| {' | '.join(cells)} |", flush=True)
