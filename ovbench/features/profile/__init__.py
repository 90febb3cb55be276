"""`ovbench profile`: where the time of a step goes, and which part makes one case slower than another.

GenAI gives no times of operators. So each process first times the real pipeline, and then runs the same
steps on the same IR with OpenVINO's counters on. Start at run.py for that, and at analysis.py for the
figures.
"""
