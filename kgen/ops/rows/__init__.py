"""What every row reduction shares: the layout of its rows, and the schedules' configs and launches."""
