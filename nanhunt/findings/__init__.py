"""From faults and trials to the parts of a report."""
