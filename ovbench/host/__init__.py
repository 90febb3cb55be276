"""This machine: its hardware and memory, its files, our child processes, and what must not leave it.

The modules hardly depend on each other. `machine.py` describes the machine for a result, `children.py` starts
and ends processes, and `files.py` writes files safely. `installer.py` has the commands that install
libraries, `installer_log.py` what is shown of their output, and `extras.py` has start.py install an extra.
"""
