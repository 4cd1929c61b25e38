"""Draw curves and statistics of runs, searches and populations, as one HTML file.

  jaxrl-e2e report runs/a runs/b --out=report.html --csv=report.csv
  jaxrl-e2e report runs --out=curves.pdf --table=scores.tex

The page needs no network. Runs that differ only in their seeds are pooled.
"""

from jaxrl_e2e.backend import devices
from jaxrl_e2e.config import flagfiles
from jaxrl_e2e.core import settings
from jaxrl_e2e.experiments import command
from jaxrl_e2e.report.report import Report, report

FLAGS = settings.describe(Report)


def main(arguments: list[str]) -> int:
    given, rest = flagfiles.parse(arguments, FLAGS)
    command.parse([word for word in rest if word.startswith("-")], FLAGS)  # Refuses them.
    devices.keep_to_cpu()
    report(rest, settings.make(Report, given))
    return command.FINISHED


def run() -> None:
    command.launch(main, lambda _: command.help_text(__doc__, list(FLAGS.values())))


if __name__ == "__main__":
    run()
