name: mxfp4
