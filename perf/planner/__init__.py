"""The planner's measurements: random products, their candidates' times, and the fit to those."""
