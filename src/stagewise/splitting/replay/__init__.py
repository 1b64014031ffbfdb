"""Split any module by replaying its forward pass.

Every stage calls the user's `compute_loss` from the top. Calls that earlier stages have made return logged results,
the stage computes its own calls, and it stops at the first call that belongs to a later stage.
"""
