"""Find the commit that slowed a job down."""
