"""Building, finding and calling the C++ modules."""
