"""`ovbench profile`: where the time of a step goes, and which part makes one case slower than another.

GenAI gives no times of operators. So the real pipeline is timed first, and then other processes take the same
steps on the same IR, with OpenVINO's counters on. Start at rounds.py for that, and at analysis.py for the
figures.
"""
