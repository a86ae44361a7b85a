"""Private. The one store: resume and every report read only this."""
