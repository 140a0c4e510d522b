"""The servers, which register their files once and then answer reads."""
