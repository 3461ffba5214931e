"""An ML back end for Label Studio. `create_app` adds its routes if `label_studio_url` is set."""

PATH = "/v1/label-studio"
