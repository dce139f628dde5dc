<?xml version="1.0" encoding="UTF-8"?>
<!-- The Symphony application that runs Scaler's worker groups. Set the version, the consumer and the Python path. -->
<Profile xmlns="http://www.platform.com/Symphony/Profile/Application" version="7.3.2">
  <Consumer applicationName="Scaler" consumerId="/Scaler"/>
  <SOAM version="7.3.2">
    <SSM/>
    <SIM/>
  </SOAM>
  <SessionTypes>
    <!-- A group outlives the Butler's connection. A retry of its task would reuse the same worker IDs. -->
    <Type name="ScalerGroup" recoverable="true" abortSessionIfClientDisconnect="false" taskRetryLimit="0"/>
  </SessionTypes>
  <Service name="ScalerService" packageName="ScalerService" default="true">
    <osTypes>
      <osType name="all" startCmd="/usr/bin/python3 ${SOAM_DEPLOY_DIR}/service.py">
        <env name="PYTHONPATH">/path/to/soamapi/directory</env>
      </osType>
    </osTypes>
  </Service>
</Profile>
