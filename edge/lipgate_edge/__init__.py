"""The appliance: runtime, playback, avatars, devices and perception; also file export and live streaming."""
