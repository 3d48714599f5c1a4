"""A cluster's settings are entries of the one table of options."""

from finback.planner.options import Options

ClusterSettings = Options
