"""What happens at an optimizer step. `driver.py` says when."""
