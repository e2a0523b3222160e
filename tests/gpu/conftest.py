collect_ignore = ["installed"]  # test_component.py runs these, in a process that has the software GPU
