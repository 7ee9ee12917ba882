"""`homeserve replay`: measure candidate limits on temporary daemons, recommend some, and prove them."""
