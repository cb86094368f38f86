"""From a trace to a fault: the symptom, its birth, the cause behind that, and the samples that it hits."""
