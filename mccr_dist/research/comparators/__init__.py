"""The methods that MCCR's and CPR's papers compare with, and ALS. A job imports one only by naming it."""
