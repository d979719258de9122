"""What a person sees and types. All that is drawn goes through `ink.py` and `output.py`."""
