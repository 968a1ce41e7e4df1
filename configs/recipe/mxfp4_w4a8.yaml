name: mxfp4_w4a8
