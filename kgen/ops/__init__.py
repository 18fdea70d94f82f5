"""One folder for each operator. Its op.py has the public function and the Definitions."""
